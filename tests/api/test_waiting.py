from gemkiln import Delta, Progress, Step, Wait, WaitEstimator


def step(number, canvas=0, length=256):
    lists = {"canvas": [0] * length, "draft": [], "entropy": [], "accepted": []}
    return Step(canvas_index=canvas, step=number, temperature=1, **lists)


def waits(timed_events, **options):
    times = iter([0, *(time for time, _ in timed_events)])
    estimator = WaitEstimator(options, lambda: next(times))
    return [estimator.update(event) for _, event in timed_events]


def test_a_prompt_and_pictures_are_projected_from_their_own_pace():
    pictures = [(20 * n, Progress(stage="images", done=n, total=3)) for n in range(2)]
    prompt = [(60 + 8 * n, Progress(stage="prefill", done=256 * n, total=4096)) for n in range(2)]
    first, second, third, fourth = waits(pictures + prompt)
    assert first is third is None
    assert second == Wait(stage="images", seconds=40, faster={"image_tokens": 140})
    assert fourth == Wait(stage="prefill", seconds=120, faster={})
    assert fourth.describe() == "About 2 min until the prompt is read"


def test_a_canvas_is_expected_to_take_as_many_steps_as_those_before():
    events = [(4 * n, step(n)) for n in range(1, 7)]
    events += [(24, Delta(text="a")), (40, step(1, 1)), (44, step(2, 1))]
    seen = waits(events)
    assert seen[0] == Wait(stage="canvas", seconds=13 * 4, faster={"canvas_length": "auto"})
    assert seen[6] is None
    assert seen[-1].seconds == 4 * 4


def test_max_steps_ends_the_wait_and_a_narrow_canvas_offers_the_other_mode():
    first, last = waits([(9, step(1, length=64)), (18, step(2, length=64))], max_steps=2)
    assert first == Wait(
        stage="canvas", seconds=9, faster={"mode": "autoregressive", "max_steps": None}
    )
    assert last is None


def test_a_quick_reply_has_no_estimate():
    assert waits([(n / 2, step(n)) for n in range(1, 10)]) == [None] * 9
