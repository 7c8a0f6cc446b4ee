"""Which lowering each target gets."""

from gemkiln.bundle.manifest import Target
from gemkiln_export.graphs.components import Components
from gemkiln_export.graphs.cpu_components import CpuComponents
from gemkiln_export.graphs.cuda_components import CudaComponents

COMPONENTS: dict[Target, type[Components]] = {"cpu": CpuComponents, "cuda": CudaComponents}
