"""Weights that already lie on an int4 grid come out of a bundle with the same codes."""

import functools
import json

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file

from gemkiln_export.export import export
from gemkiln_export.weights.grid import find_steps
from gemkiln_export.weights.packing import Format, pack
from gemkiln_export.weights.quantize import quantize, quantize_int4
from tests.support.operators import unpack
from tests.support.releases import write_release
from tests.support.tools import in_process

BF16 = ml_dtypes.bfloat16
LAYER = "model.decoder.layers.0"


@pytest.fixture(scope="module")
def releases(checkpoints, tmp_path_factory):
    """Those of "wide" have bf16 scales, and those of "global" fp16 ones."""
    return functools.cache(
        lambda geometry: write_release("int4", checkpoints(geometry), tmp_path_factory.mktemp("4"))
    )


def released(folder, *modules):
    """Codes and scales, of the modules one above another."""
    tensors = load_file(folder / "model.safetensors")
    leaves = [
        [tensors[f"{LAYER}.{module}.weight_{leaf}"] for leaf in ("packed", "shape", "scale")]
        for module in modules
    ]
    codes = torch.cat([unpack_from_int32(packed, 4, shape) for packed, shape, _ in leaves])
    return codes.numpy(), torch.cat([scale for *_, scale in leaves]).float().numpy()


def weights_of(bundle):
    stored = ir.load(bundle / "backbone.onnx").graph.initializers
    return lambda name: stored[f"{LAYER}.{name}"].const_value.numpy()


def in_bf16(scales):
    return scales.astype(BF16).astype(np.float32)


@pytest.mark.parametrize(
    "geometry, precision", [("wide", "q4"), ("global", "q4"), ("global", "q8")]
)
def test_the_cpu_keeps_a_releases_codes(releases, tmp_path, geometry, precision):
    source, _ = releases(geometry)
    export(str(source), tmp_path / "bundle", precision)
    stored, bulk = (
        weights_of(tmp_path / "bundle"),
        Format.INT4 if precision == "q4" else Format.INT8,
    )
    stacked = [f"self_attn.{part}_proj" for part in ("qkv" if geometry == "wide" else "qk")]
    for packed, form, modules in (
        (stored("experts.gate_up.packed")[1, ::2], bulk, ["experts.1.gate_proj"]),
        (stored("experts.gate_up.packed")[1, 1::2], bulk, ["experts.1.up_proj"]),
        (stored("experts.down.packed")[1], bulk, ["experts.1.down_proj"]),
        (stored("mlp.gate_up.packed")[0, 1::2], Format.INT8, ["mlp.up_proj"]),
        (stored("mlp.down.packed")[0], Format.INT8, ["mlp.down_proj"]),
        (stored("self_attn.q_proj.weight.packed"), Format.INT8, stacked),
    ):
        codes, scales = released(source, *modules)
        with_unit_scales = packed.copy()
        with_unit_scales[..., -64:] = np.ones(32, BF16).view(np.uint8)
        np.testing.assert_array_equal(unpack(with_unit_scales, form, *codes.shape), codes)
        due = codes * in_bf16(scales).repeat(32, axis=1)
        np.testing.assert_array_equal(unpack(packed, form, *codes.shape), due)


@pytest.mark.parametrize("geometry", ["wide", "global"])
def test_cuda_keeps_a_releases_codes(releases, tmp_path, geometry):
    source, _ = releases(geometry)
    export(str(source), tmp_path / "bundle", "q4", target="cuda")
    stored = weights_of(tmp_path / "bundle")
    factor = load_file(source / "model.safetensors")[f"{LAYER}.router.per_expert_scale"][1].item()
    for stack, rows, module, times in (
        ("gate_up", slice(0, None, 2), "gate", 1),
        ("gate_up", slice(1, None, 2), "up", 1),
        ("down", slice(None), "down", factor),
    ):
        codes, scales = released(source, f"experts.1.{module}_proj")
        pairs, steps = (stored(f"experts.{stack}_proj.{p}")[1, rows] for p in ("codes", "scales"))
        found = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1).astype(int) - 8
        np.testing.assert_array_equal(found[: len(codes), : codes.shape[1]], codes)
        np.testing.assert_array_equal(
            steps[: len(scales), : scales.shape[1]].astype(np.float32), in_bf16(scales * times)
        )


def test_a_release_in_16_bits_gives_the_bundle_of_the_packed_one(releases, tmp_path):
    packed, decoded = (
        export(str(folder), tmp_path / folder.name, "q4") for folder in releases("wide")
    )
    assert packed.files == decoded.files


def test_on_cuda_it_gives_the_same_codes(releases, tmp_path):
    """The router's scale is multiplied in first there, which can move a scale's last bit."""
    for folder in releases("wide"):
        export(str(folder), tmp_path / folder.name, "q4", target="cuda")
    packed, decoded = (weights_of(tmp_path / folder.name) for folder in releases("wide"))
    for stack in ("experts.gate_up_proj", "experts.down_proj"):
        np.testing.assert_array_equal(packed(f"{stack}.codes"), decoded(f"{stack}.codes"))
        scales = (stored(f"{stack}.scales").astype(np.float32) for stored in (packed, decoded))
        np.testing.assert_allclose(*scales, rtol=2**-7)


@pytest.mark.parametrize("source", [0, 1], ids=["packed", "in 16 bits"])
def test_verify_holds_such_a_bundle_to_q8s_limit(releases, tmp_path, source):
    folder = releases("wide")[source]
    export(str(folder), tmp_path / "bundle", "q4")
    done = in_process("verify", tmp_path / "bundle", "--against", folder, "--json", "--steps", 1)
    errors = json.loads(done.stdout)["errors"]
    assert max(column["first_step_state_error"] for column in errors.values()) < 0.05


def trained_on_a_grid(dtype, blocks=3000):
    """Scales of either sign, and a largest code of anything from 1 to 8."""
    random = np.random.default_rng(0)
    largest = random.integers(1, 9, blocks)
    codes = np.clip(np.rint(random.normal(0, largest / 2.5, (32, blocks))), -largest, largest)
    codes = np.minimum(codes, 7)
    codes[0], codes[1] = -largest, 1
    scales = random.uniform(0.001, 0.01, blocks) * random.choice([-1, 1], blocks)
    return codes, scales, (codes * scales).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_qat_releases_grid_is_recognised(dtype, bits):
    codes, scales, blocks = trained_on_a_grid(dtype)
    found, steps = quantize(blocks, bits)
    np.testing.assert_array_equal(found * np.sign(steps), codes * np.sign(scales))
    np.testing.assert_allclose(np.abs(steps), np.abs(scales), rtol=2**-7)
    searched = np.multiply(*quantize_int4(blocks))
    assert np.linalg.norm(found * steps - blocks) < 0.1 * np.linalg.norm(searched - blocks)


@pytest.mark.filterwarnings("error")
def test_other_blocks_beside_a_grid_are_quantised_as_usual():
    _, _, blocks = trained_on_a_grid(BF16, 64)
    other = in_bf16(np.random.default_rng(1).standard_normal((32, 5000)))
    assert find_steps(other) is None
    assert find_steps(np.zeros((32, 9), np.float32)) is None
    other[:, 0] = 0
    mixed = quantize(np.concatenate([blocks, other], axis=1), 4)
    for found, grid, usual in zip(mixed, quantize(blocks, 4), quantize_int4(other), strict=True):
        np.testing.assert_array_equal(found, np.concatenate([grid, usual], axis=-1))


def test_a_matrix_that_a_release_left_out_may_stand_beside_one_with_scales():
    codes, scales, blocks = trained_on_a_grid(np.float32, 20)
    matrix = np.concatenate([blocks.T, np.random.default_rng(1).standard_normal((20, 32), "f")])
    steps = np.concatenate([scales, np.full(20, np.nan)]).astype(np.float32)[:, None]
    found = unpack(pack(matrix, Format.INT8, steps=steps), Format.INT8, 40, 32)
    np.testing.assert_array_equal(found[:20], (codes * in_bf16(scales)).T)
    np.testing.assert_allclose(found[20:], matrix[20:], atol=0.02)
