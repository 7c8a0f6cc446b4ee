import pytest

from gemkiln import ExportError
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


def test_a_cuda_export_refuses_it(checkpoints, tmp_path):
    with pytest.raises(ExportError, match=r"q4-small is for the CPU.*--precision q4"):
        export(str(checkpoints()), tmp_path / "small", "q4-small", target="cuda")
    assert not any(tmp_path.iterdir())
