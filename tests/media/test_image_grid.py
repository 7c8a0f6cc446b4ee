import numpy as np
import pytest
from transformers import Gemma4ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from gemkiln import IMAGE_BUDGETS, Appliance, RequestError
from gemkiln.bundle.contract import Element
from gemkiln.media.image_grid import fit_picture, size_image
from gemkiln.runner.runner import Runner
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln.store.opening import open_bundle
from gemkiln_export.export import write_bundle
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.generated.geometry import FULL_SIZE
from tests.support.small_models import picture

budgets = pytest.mark.parametrize("budget", IMAGE_BUDGETS)
STRIPS = [(16, 16000), (10, 10000), (1, 1000)]
AWKWARD = [*STRIPS, *(size[::-1] for size in STRIPS), (1, 1), (640, 480)]

ONE_HEAD = {"heads": 1, "kv_heads": 1}
TINY = FULL_SIZE.model_copy(
    update={
        "text": FULL_SIZE.text.model_copy(
            update={
                "vocabulary": 384,
                "width": 64,
                "experts": 8,
                "mlp_width": 64,
                "expert_width": 32,
                "layers": tuple(
                    layer.model_copy(update=ONE_HEAD) for layer in FULL_SIZE.text.layers[4:6]
                ),
            }
        ),
        "vision": FULL_SIZE.vision.model_copy(update={"width": 64, "layers": 0}),
    }
)


@budgets
def test_every_size_gets_the_references_grid(budget):
    random = np.random.default_rng(budget)
    sizes = np.exp(random.uniform(0, np.log(60_000), (40_000, 2))).astype(int).tolist()
    sizes += [(width, height) for width in range(1, 150) for height in range(1, 150)]
    # Shapes that fill the budget exactly, where one rounding decides a whole row of tokens.
    sizes += [(n * k, budget // n * k) for n in range(1, budget + 1) for k in range(1, 50)]
    for width, height in sizes:
        grid = size_image(width, height, budget, 48)
        expected = get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
        assert (grid.rows * 48, grid.columns * 48) == expected, (width, height)
        assert 1 <= grid.tokens <= budget


@pytest.fixture(scope="module")
def published_patches(tmp_path_factory):
    """A bundle with the published patch and pool sizes, and a tower without layers."""
    folder = tmp_path_factory.mktemp("patches") / "bundle"
    write_bundle(generated_checkpoint(TINY), folder, "q4")
    return open_bundle(folder)


@budgets
def test_placeholders_equal_the_towers_outputs_and_the_references_count(published_patches, budget):
    images = [picture(*size) for size in AWKWARD]
    processor = Gemma4ImageProcessorPil(max_soft_tokens=budget)
    expected = [processor([image])["num_soft_tokens_per_image"][0] for image in images]
    if budget == 280:
        assert expected[:6] == [280] * 6
    runner = Runner(published_patches, MemoryPlan(TINY, 0, Element.BFLOAT16), 2)
    outputs = [runner.run_vision(fit_picture(image, budget, TINY.vision)) for image in images]
    assert list(map(len, outputs)) == expected
    with Appliance(published_patches.folder) as appliance:
        ids = np.array(
            appliance.chat("?", images, image_tokens=budget, max_tokens=1, max_steps=1).prompt_ids
        )
    starts, ends = (
        np.flatnonzero(ids == t) for t in (TINY.tokens.image_start, TINY.tokens.image_end)
    )
    assert (ends - starts - 1).tolist() == expected
    assert (ids == TINY.tokens.image).sum() == sum(expected)


@pytest.mark.parametrize("size", [(640, 480), (33, 700), (3000, 2000)])
def test_patches_hold_the_references_pixels(size):
    image = picture(*size)
    expected = Gemma4ImageProcessorPil(max_soft_tokens=70)([image], return_tensors="np")
    pixels, positions = fit_picture(image, 70, TINY.vision).patches(TINY.vision)
    order = np.lexsort(positions.T)
    np.testing.assert_array_equal(positions[order], expected["image_position_ids"][0, : len(order)])
    np.testing.assert_allclose(pixels[order], expected["pixel_values"][0, : len(order)], atol=1e-7)


def test_a_picture_longer_than_the_position_table_is_refused():
    with pytest.raises(RequestError, match=r"840 patches long.*up to 100"):
        fit_picture(picture(1000, 1), 280, TINY.vision.model_copy(update={"max_position": 100}))
