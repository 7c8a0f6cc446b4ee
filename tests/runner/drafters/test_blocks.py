"""DFlash and DSpark draft what their makers' code drafts, and never change a reply."""

import functools
import shutil

import numpy as np
import pytest

from gemkiln import Appliance
from gemkiln.bundle.blocks import Markov
from gemkiln.runner.segments import CanvasPass, Chunk, Round
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_drafter import add_drafter, find_drafter
from gemkiln_export.generated.checkpoint import generated_drafter
from gemkiln_export.generated.geometry import FULL_SIZE_DFLASH, block_layer
from tests.scheduler.test_pool import together
from tests.support import block_drafters as makers
from tests.support.scripted import Watched
from tests.support.small_models import picture, prompt_of

AR = {"mode": "autoregressive"}
RECORDED = np.load(makers.RECORD / "drafts.npz")
IDS = RECORDED["ids"].tolist()
PROMPT = prompt_of(makers.PROMPT_TOKENS)
GREEDY = {"temperature": 0, "draft_tokens": 16, "max_tokens": makers.REPLY_TOKENS}


class Alone(Watched):
    """Its drafter has no rival."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.runner.speculation.free_drafters.clear()
        self.drafter = self.runner.speculation.drafter


@pytest.fixture(scope="module")
def drafting(bundles, tmp_path_factory):
    @functools.cache
    def bundle(case, geometry=makers.TARGET, precision="full", target="cpu", **changes):
        folder = tmp_path_factory.mktemp(case)
        shutil.copytree(bundles(geometry, precision, target=target), folder / "bundle")
        source = makers.save(case, folder / "drafter", **changes)
        add_drafter(folder / "bundle", find_drafter(str(source)))
        return folder / "bundle"

    return bundle


def watch_drafts(app):
    """By a round's position, its guesses and their logits. The round then gets true drafts up to
    the next anchor and wrong ones from there, so that the cache sees accepted and rejected rows.
    """
    drafter, found, logits = app.drafter, {}, []
    guess, run_head, run_blocks = drafter.guess, drafter.run_head, drafter.run_blocks

    def watched_head(*given):
        outputs = run_head(*given)
        logits.extend(np.array(outputs[1]))
        return outputs

    def watched_blocks(*given):
        outputs = run_blocks(*given)
        if not drafter.model.has_head_graph:
            logits.extend(np.array(app.runner.next_token.all_logits(outputs[0])))
        return outputs

    def steered(rounds):
        [own], start = guess(rounds), rounds[0][0].start
        found[start] = own.tokens, np.array(logits), own.confidences
        logits.clear()
        places = range(start + 1, start + 1 + len(own.tokens))
        own.tokens = [IDS[at] ^ (at in makers.ANCHORS or at % 7 == 0) for at in places]
        return [own]

    drafter.guess, drafter.run_head, drafter.run_blocks = steered, watched_head, watched_blocks
    return found


def assert_as_recorded(case, found, anchors=makers.ANCHORS):
    for anchor in anchors:
        (tokens, logits, confidences), index = found[anchor], makers.ANCHORS.index(anchor)
        due = RECORDED[f"{case} logits"][index][: len(tokens)]
        np.testing.assert_allclose(logits[: len(due), :: makers.STRIDE], due, atol=2e-3)
        assert tokens == RECORDED[f"{case} tokens"][index].tolist()
        due = RECORDED[f"{case} confidences"][index] if f"{case} confidences" in RECORDED else []
        np.testing.assert_allclose(confidences, due, atol=1e-3)


@pytest.mark.parametrize("case", makers.cases())
def test_drafts_are_the_makers_past_the_window_and_after_rejections(drafting, case):
    with Alone(drafting(case)) as app:
        found = watch_drafts(app)
        reply = app.chat(PROMPT, **GREEDY)
    assert reply.prompt_ids + reply.token_ids == IDS
    assert 60 < reply.stats.drafts.accepted < reply.stats.drafts.drafted
    assert_as_recorded(case, found)


@pytest.mark.parametrize(
    "case, changes",
    [
        ("z-lab", {"target_layer_ids": (-1, 0)}),
        ("z-lab", {"sliding_window": 31}),
        ("z-lab", {"input_embedding_scale": 1.0}),
        ("z-lab", {"is_causal": False}),
        ("speculators", {"aux_hidden_state_layer_ids": (0, 1)}),
        ("speculators", {"sample_from_anchor": False}),
        ("speculators-dflash", {"sample_from_anchor": True}),
    ],
)
def test_taps_or_a_first_row_that_are_off_by_one_show_in_the_logits_alone(drafting, case, changes):
    with Alone(drafting(case, **changes)) as app:
        found = watch_drafts(app)
        reply = app.chat(PROMPT, **GREEDY)
    assert reply.prompt_ids + reply.token_ids == IDS
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_as_recorded(case, found)


@pytest.mark.parametrize("case", ["z-lab", "speculators"])
def test_a_remembered_prefix_brings_the_drafters_keys(drafting, case):
    """The first request has no drafts, and its last page is copied for the second."""
    with Alone(drafting(case)) as app:
        app.chat(PROMPT, draft_tokens=0, max_tokens=3, seed=1)
        found = watch_drafts(app)
        reply = app.chat(PROMPT, **GREEDY)
    assert reply.stats.cached_tokens == makers.PROMPT_TOKENS - 1
    assert_as_recorded(case, found)


@pytest.mark.parametrize("case", ["z-lab", "deepspec-gemma", "specforge", "speculators"])
def test_cuda_graphs_draft_the_same_up_to_rounding(drafting, either_gpu, case):
    with Alone(drafting(case, target="cuda"), "cuda", context=256, slots=1) as app:
        found = watch_drafts(app)
        app.chat(PROMPT, **GREEDY | {"max_tokens": 8})
    _, logits, _ = found[makers.ANCHORS[0]]
    ours, due = logits[0, :: makers.STRIDE], RECORDED[f"{case} logits"][0, 0]
    np.testing.assert_allclose(ours, due, atol=0.1)


@pytest.mark.parametrize(
    "heads, settings, changes",
    [
        ((24, 4, 256), {}, {"markov": Markov(rank=8), "confidence": "state", "first_row": 0}),
        ((32, 8, 128), {"cache_bits": 8}, {}),
    ],
)
def test_any_heads_leave_replies_as_they_are_from_any_cache(
    bundles, tmp_path, heads, settings, changes
):
    bundle = shutil.copytree(bundles("plain", "q4"), tmp_path / "bundle")
    text = open_bundle(bundle).model.text
    sizes = {"vocabulary": text.vocabulary, "width": text.width, "mlp_width": 96, "window": 40}
    sizes |= {"taps": (0, 1), "target_layers": 3}
    sizes["layers"] = (block_layer("sliding", *heads), block_layer("global", *heads))
    add_drafter(bundle, generated_drafter(FULL_SIZE_DFLASH.model_copy(update=sizes | changes)))
    requests = [AR | {"temperature": 0}, AR | {"seed": 3}, {"seed": 3, "max_steps": 2}]

    def replies(app, **options):
        given = prompt_of(150), [picture(30, 20)]
        common = {"image_tokens": 70, "max_tokens": 24}
        return [
            app.chat(*given, **common, **own, **options if "mode" in own else {})
            for own in requests
        ]

    with Appliance(bundles("plain", "q4"), **settings) as app:
        plain = [reply.token_ids for reply in replies(app, draft_tokens=0)]
    with Alone(bundle, **settings) as app:
        cold, warm = replies(app, draft_tokens=15), replies(app)
    assert [reply.token_ids for reply in cold] == [reply.token_ids for reply in warm] == plain
    assert cold[0].stats.drafts.drafted > 100
    assert (cold[0].stats.cached_tokens, warm[0].stats.cached_tokens > 150) == (0, True)


def all_guesses(app, requests):
    """By each request's seed, the guesses of each of its rounds."""
    found, guess = {}, app.drafter.guess

    def watched(rounds):
        guesses = guess(rounds)
        for (round_, _), own in zip(rounds, guesses, strict=True):
            found[round_.draw_settings.seed, round_.start] = list(own.tokens)
        return guesses

    app.drafter.guess = watched
    streams = together(app, [{"prompt": prompt, **options} for prompt, options in requests])
    return found, [events[-1].token_ids for events in streams]


def test_blocks_share_batches_with_canvases_and_prompts(drafting):
    bundle = drafting("deepspec", "plain")
    requests = [
        (prompt_of(20 + 30 * n, n), AR | {"seed": n, "draft_tokens": 2 + n, "max_tokens": 40})
        for n in range(2)
    ]
    requests += [
        ("Hi", {"seed": 5, "max_tokens": 32}),
        (prompt_of(300), {"seed": 6, "max_tokens": 4}),
    ]
    with Alone(bundle, slots=1) as app:
        alone = all_guesses(app, requests)
    with Alone(bundle, slots=4, chunk_tokens=64) as app:
        kinds, run = [], app.runner.run
        app.runner.run = lambda batch: (kinds.append([*map(type, batch)]), run(batch))[1]
        assert all_guesses(app, requests) == alone
    assert any(batch.count(Round) == 2 and {CanvasPass, Chunk} <= {*batch} for batch in kinds)


def test_a_request_that_is_set_back_drafts_as_it_would_have(drafting, monkeypatch):
    options = AR | {"draft_tokens": 1, "max_tokens": 560, "ignore_eos": True}
    requests = [(prompt_of(30, n), options | {"seed": n}) for n in range(2)]
    with Alone(drafting("z-lab"), threads=1) as app:
        roomy = all_guesses(app, requests)
    monkeypatch.setattr("gemkiln.scheduler.memory.plan.CACHE_SHARE", 0)
    with Alone(drafting("z-lab"), context=1000, slots=3, threads=1) as app:
        assert all_guesses(app, requests) == roomy
        assert app.load.set_backs


def test_the_drafters_pages_are_planned_and_its_window_is_recycled(drafting, bundles):
    with Appliance(bundles(makers.TARGET), context=2048, slots=1) as app:
        bare = app._plan
    with Alone(drafting("z-lab"), context=2048, slots=1) as app:
        plan, held, run = app._plan, [], app.runner.run
        app.runner.run = lambda batch: (held.append(batch[0].sequence.size), run(batch))[1]
        app.chat(prompt_of(1500), max_tokens=4, draft_tokens=2, seed=0)
    page = 2 * 3 * 24 * 64 * 4  # keys and values of 3 heads of 24, in fp32
    pages = plan.pages["drafter_sliding"] + plan.pages["drafter_global"]
    assert plan.cache - bare.cache == pages * page
    assert held[-1]["drafter_global"] == 24
    assert held[-1]["drafter_sliding"] <= 4


def test_a_block_is_cut_where_confidence_falls(drafting):
    with Alone(drafting("deepspec")) as app:
        guess = app.drafter.guess

        def sure_of_two(rounds):
            [own], start = guess(rounds), rounds[0][0].start
            own.tokens = IDS[start + 1 :][: len(own.tokens)]
            own.confidences = [1, 1, 0, 0, 0][: len(own.tokens)]
            return [own]

        app.drafter.guess = sure_of_two
        app.runner.speculation.planner.note_batch = lambda *_: None  # costs stay the usual ones
        reply = app.chat(PROMPT, temperature=0, max_tokens=30)
    assert (reply.stats.drafts.rounds, reply.stats.drafts.drafted) == (10, 20)
