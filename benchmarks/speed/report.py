"""The figures as Markdown tables. A row is left out if a contestant of it did not run."""

from collections.abc import Iterable, Iterator, Sequence

from .serving import REPLY_TOKENS, STEPS
from .turns import Figures

Row = Sequence[str]
# A name, our figure, theirs, and the least ratio that is aimed for.
Race = tuple[str, str, str, float | None]

PEER: list[Race] = [
    ("Left to right at `q4`", "q4.tokens.rate", "peer.tokens.rate", 1.05),
    ("Left to right at `q4-small`", "small.tokens.rate", "peer.tokens.rate", 1.4),
    ("Prefill at `q4`", "q4.prefill.rate", "peer.prefill.rate", 2.3),
]
BASELINE: list[Race] = [
    (name, ours, f"baseline.{ours.partition('.')[2].removeprefix('auto_')}", target)
    for name, ours, target in (
        ("A step of 256", "ours.steps.seconds", 1.3),
        ("Its layers", "ours.steps.layers", None),
        ("Its head and sampler", "ours.steps.head", None),
        ("The step with the `int16_canvas` shortcut", "rounded.steps.seconds", None),
        ('The first step with `"auto"`, against one of 256', "ours.auto_steps.first", 4.5),
        ("The tower, at 280 soft tokens", "ours.tower.seconds", 1.7),
        ("The tower with the `int16_tower` shortcut", "rounded.tower.seconds", None),
        ("That picture, until the first token", "rounded.tower.reply", None),
        ("Prefill", "ours.prefill.rate", None),
        ("Left to right", "ours.tokens.rate", None),
    )
]
MEMORY_TARGET_GB = 20


def tables(f: Figures) -> Iterator[str]:
    yield from _table(["", "gemkiln", "llama.cpp", "Ratio", "Target"], _races(f, PEER))
    yield from _table(["", "Now", "Baseline", "Ratio", "Target"], _races(f, BASELINE))
    yield from _table(["", "Figure"], _others(f))
    yield from _table(["Operator", "Seconds", "Share"], _profile(f))
    yield from _table(["", "Projected", "Measured"], _projections(f))
    yield from _table(["", "Plain step", "Round of 4 drafts"], _decoding(f))
    errors = ["Positions", "Worst entropy error", "Worst soft embedding error"]
    yield from _table(["At `q4`", *errors], _shortcuts(f))
    starter = {name.rpartition(".")[2]: f[name] for name in f if ".starter." in name}
    yield (
        "\nThe starter gets {right:.0f} of {replies:.0f} replies right in {steps:.0f} steps, and "
        "without shortcuts {right_without:.0f} in {steps_without:.0f}.".format(**starter)
    )


def _table(heading: Row, rows: Iterable[Row]) -> Iterator[str]:
    yield f"\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|"
    yield from (f"| {' | '.join(row)} |" for row in rows)


def _races(f: Figures, races: list[Race]) -> Iterator[Row]:
    for name, ours, theirs, target in races:
        is_rate = ours.endswith(".rate")
        shown = [
            f"{f[key]:.3g} {'tokens/s' if is_rate else 's'}" for key in (ours, theirs) if key in f
        ]
        if theirs not in f:
            yield [name, *shown, "", "", ""]
            continue
        ratio = f[ours] / f[theirs] if is_rate else f[theirs] / f[ours]
        verdict = f"{target}{', missed' * (ratio < target)}" if target else ""
        yield [name, *shown, f"{ratio:.2f}", verdict]


def _others(f: Figures) -> Iterator[Row]:
    peaks = f"{f['peak.int8'] / 1e9:,.0f} Gop/s, {f['peak.memory'] / 1e9:.0f} GB/s"
    yield "The machine's int8 peak and memory bandwidth", peaks
    yield "Mean entropy of the timed steps", f"{f['ours.steps.entropy']:.1f} nats"
    yield "A step of 64", f"{f['ours.auto_steps.seconds']:.2f} s"
    yield (
        f"Peak resident memory at `q4`, with the weights (target: {MEMORY_TARGET_GB} GB at most)",
        f"{f['ours.memory.peak'] / 1e9:.1f} GB",
    )
    yield "From the start of `gemkiln serve` until it answers", f"{f['serving.ready']:.1f} s"
    for mode, how in (
        ("diffusion", f'at 280 soft tokens, in {STEPS} steps with `"auto"`'),
        ("autoregressive", "at 140 soft tokens, left to right"),
    ):
        if seconds := f.get(f"serving.{mode}"):
            yield f"Its answer of {REPLY_TOKENS} tokens to a photograph {how}", f"{seconds:.1f} s"


def _profile(f: Figures) -> Iterator[Row]:
    """Of one step of 256."""
    times = {name.rpartition(".")[2]: f[name] for name in f if name.startswith("ours.profile.")}
    total = sum(times.values())
    large = {f"`{name}`": seconds for name, seconds in times.items() if seconds > 0.02 * total}
    ranked = sorted(large.items(), key=lambda item: -item[1])
    for name, seconds in [*ranked, ("All others", total - sum(large.values()))]:
        yield name, f"{seconds:.2f}", f"{seconds / total:.0%}"


def _projections(f: Figures) -> Iterator[Row]:
    for name, projected, measured in (
        ("Prefill, tokens/s", "prefill", "prefill.rate"),
        ("A step of 256, seconds", "step", "steps.seconds"),
        ("Left to right, tokens/s", "tokens", "tokens.rate"),
    ):
        yield name, f"{f[f'doctor.{projected}']:.3g}", f"{f[f'ours.{measured}']:.3g}"


def _decoding(f: Figures) -> Iterator[Row]:
    kinds = ("drafted.tokens", "drafted.rounds")
    yield "Whole", *(f"{1000 / f[f'{kind}.rate']:.0f} ms" for kind in kinds)
    for part in ("layers", "head"):
        yield part.title(), *(f"{1000 * f[f'{kind}.{part}']:.0f} ms" for kind in kinds)
    yield "In plain steps", "1", f"{f['drafted.tokens.rate'] / f['drafted.rounds.rate']:.2f}"


def _shortcuts(f: Figures) -> Iterator[Row]:
    for name, title in (("starter", "The starter"), ("generated", "The generated model")):
        worst = (
            f[f"shortcuts.{name}.worst_{part}_share"] for part in ("entropy", "soft_embedding")
        )
        yield title, f"{f[f'shortcuts.{name}.positions']:,.0f}", *(f"{x:.3f}" for x in worst)
