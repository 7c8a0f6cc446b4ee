import onnx_ir as ir

from gemkiln.bundle.manifest import read_manifest
from gemkiln_export.export import export
from tests.support.tools import in_process


def test_it_warns_shrinks_only_the_backbone_and_passes_verify(bundles, checkpoints, tmp_path):
    source, small = str(checkpoints("wide")), tmp_path / "small"
    said = in_process("export", source, "-o", str(small), "--precision", "q4-small").stderr
    assert "double DiffusionGemma's denoising steps" in said
    ours, usual = (read_manifest(folder).files for folder in (small, bundles("wide", "q4")))
    assert ours["backbone.weights"].size < usual["backbone.weights"].size
    assert ours["vision.weights"] == usual["vision.weights"]
    in_process("verify", str(small), "--against", source, "--mode", "autoregressive")


def test_on_cuda_its_dense_products_are_in_4_bits_too(checkpoints, tmp_path):
    export(str(checkpoints()), tmp_path / "small", "q4-small", target="cuda")
    graph = ir.load(tmp_path / "small/backbone.onnx").graph
    assert {n.attributes["bits"].value for n in graph if n.op_type == "MatMulNBits"} == {4}
