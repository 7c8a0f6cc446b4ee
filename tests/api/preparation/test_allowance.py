from gemkiln.api.preparation.allowance import Allowance


def granted(*claims):
    return [claim.granted.done() for claim in claims]


def test_claims_wait_until_they_fit_and_a_shrunk_one_makes_room():
    memory = Allowance(100)
    first, second, third = (memory.claim(60) for _ in range(3))
    assert granted(first, second, third) == [True, False, False]
    first.shrink(40)
    assert (granted(second, third), memory.used) == ([True, False], 100)
    for claim in (third, first, first, second):
        claim.release()
    assert (memory.used, memory.waiting, granted(third)) == (0, 0, [False])


def test_smaller_claims_overtake_a_large_one_but_not_for_ever():
    memory = Allowance(100)
    held, large, overtakers = memory.claim(10), memory.claim(100), 0
    while not large.granted.done():
        following = memory.claim(10)
        held.release()
        held, overtakers = following, overtakers + following.granted.done()
        assert overtakers <= 10
    assert overtakers > 5


def test_small_claims_have_memory_that_large_ones_cannot_take():
    memory = Allowance(110, small=5, spare=10)
    claims = [memory.claim(size) for size in (100, 6, 5, 5, 5)]
    assert (granted(*claims), memory.used) == ([True, False, True, True, False], 110)


def test_a_cancelled_claim_is_passed_over():
    turns = Allowance(1)
    first, cancelled, last = (turns.claim(1) for _ in range(3))
    cancelled.granted.cancel()
    first.release()
    cancelled.release()
    assert (granted(last), turns.used) == ([True], 1)
