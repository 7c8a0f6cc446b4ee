"""The number of drafts, on a simulated machine."""

import random

import pytest

from gemkiln.runner.draft_planner import DraftPlanner


class Sequence:
    pass


def choose(planner, sequence, most, rounds, other_rows):
    return planner.best([planner.chance(sequence)] * most, rounds, other_rows).drafts


def simulate(planner, sequence, chance, share, rounds=600, base=1.0):
    """Tokens for each plain step's time, and the drafts of each round."""
    dice, tokens, seconds, counts = random.Random(0), 0, 0, []
    for _ in range(rounds):
        counts.append(count := choose(planner, sequence, 8, 1, 0))
        accepted = next((n for n in range(count) if dice.random() >= chance), count)
        planner.note_round(sequence, count, accepted)
        planner.note_batch([count], base * (1 + share * count) * dice.uniform(1, 1.1))
        tokens, seconds = tokens + accepted + 1, seconds + 1 + share * count
    return tokens / seconds, counts


@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.8, 1])
@pytest.mark.parametrize("share", [0.05, 0.3, 1.2])
def test_it_comes_within_a_tenth_of_the_best_fixed_number(chance, share):
    best = max(sum(chance**n for n in range(k + 1)) / (1 + share * k) for k in range(9))
    assert simulate(DraftPlanner(), Sequence(), chance, share)[0] >= 0.9 * best


@pytest.mark.parametrize("chance, share", [(0.05, 0.3), (0.9, 1.5)], ids=["misses", "dear"])
def test_it_stops_where_drafting_loses_and_resumes_when_it_pays(chance, share):
    planner, sequence = DraftPlanner(), Sequence()
    assert simulate(planner, sequence, chance, share)[1][100:].count(0) > 450
    assert sorted(simulate(planner, sequence, 0.95, 0.1, rounds=300)[1][200:])[10] >= 4


def test_one_replys_misses_do_not_count_against_another():
    planner, unlucky = DraftPlanner(), Sequence()
    simulate(planner, unlucky, 0, 0.2, rounds=50)
    assert choose(planner, unlucky, 8, 1, 0) < choose(planner, Sequence(), 8, 1, 0)


def test_a_slower_step_is_not_taken_for_a_dearer_draft_for_long():
    planner, sequence = DraftPlanner(), Sequence()
    simulate(planner, sequence, 0.9, 0.1, rounds=100)
    assert sorted(simulate(planner, sequence, 0.9, 0.1, rounds=100, base=5)[1][20:])[10] >= 4


def test_beside_a_canvas_drafts_are_nearly_free():
    planner = DraftPlanner()
    assert choose(planner, Sequence(), 8, 1, 256) == 8 > choose(planner, Sequence(), 8, 1, 0)


def test_a_slow_first_batch_does_not_turn_drafting_off():
    planner, sequence = DraftPlanner(), Sequence()
    simulate(planner, sequence, 0.9, 0.2, rounds=1, base=50)
    assert simulate(planner, sequence, 0.9, 0.2, rounds=30)[1].count(0) == 1


def test_a_neighbour_with_a_fixed_number_of_drafts_does_not_turn_drafting_off():
    planner, sequence, counts = DraftPlanner(), Sequence(), []
    for _ in range(100):
        counts.append(choose(planner, sequence, 8, 2, 0))
        planner.note_batch([counts[-1], 1], 1.0)
    assert counts.count(0) <= 4


def timed_blocks(block_seconds, row_seconds):
    planner = DraftPlanner()
    for _ in range(3):
        planner.note_batch([4], 1 + 4 * row_seconds, free=True)
        planner.note_block(1, block_seconds)
    planner.note_batch([0], 1)
    return planner


@pytest.mark.parametrize(
    "chance, block_seconds, row_seconds, drafts",
    [(0.9, 0.1, 0.01, 15), (0.9, 0.5, 0.3, 7), (0.5, 0.1, 0.2, 2), (0.5, 0.9, 0.2, 0)],
)
def test_a_block_costs_its_pass_once_and_each_row_that_is_checked(
    chance, block_seconds, row_seconds, drafts
):
    planner = timed_blocks(block_seconds, row_seconds)
    assert planner.best([chance] * 15, 1, 0, block=True).drafts == drafts


def test_confidence_counts_for_as_much_as_it_has_proved_true():
    planner, sequence, sure = timed_blocks(0.5, 0.3), Sequence(), [0.99] * 7
    assert planner.worth_checking(sequence, sure, 1, 0) == 7
    assert planner.worth_checking(sequence, [0.99, 0.99, 0.1, 0.99], 1, 0) == 2
    for _ in range(10):
        planner.note_confidences(sequence, sure, accepted=0)
    assert planner.worth_checking(sequence, sure, 1, 0) == 1


@pytest.mark.parametrize("accepted, least, most", [(7, 0.95, 1), (0, 0.7, 0.7)])
def test_a_reply_starts_from_the_success_of_earlier_ones_and_not_from_their_failure(
    accepted, least, most
):
    planner, earlier = DraftPlanner(), Sequence()
    for _ in range(5):
        planner.note_round(earlier, 7, accepted)
    assert least <= planner.chance(Sequence()) <= most
