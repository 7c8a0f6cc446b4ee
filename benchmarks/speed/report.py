"""The figures as Markdown tables, and the ratios as a chart."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from speed.turns import Figures

STEP_OPERATIONS = 2.05e12
Results = Mapping[str, Figures]


@dataclass(frozen=True)
class Race:
    """Seconds for us and for a peer."""

    name: str
    ours: float
    theirs: float
    peer: str = "transformers"
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def races(results: Results) -> Iterator[Race]:
    if f := results.get("peers"):
        step = f["transformers.step"]
        yield Race("Whole step", f["peaked.step"], step, target=7)
        yield Race("Whole step, flat logits", f["flat.step"], step)
        forward = f["transformers.forward"]
        yield Race("Whole step, peer without its sampler", f["peaked.step"], forward)
        yield Race("Layers alone", f["peaked.layers"], f["transformers.layers"], target=3)
        yield Race("Prefill", f["peaked.prefill"], f["transformers.prefill"], target=3)
        yield Race(
            "Vision tower, 280 tokens", f["tower.vision"], f["their_tower.vision"], target=1.5
        )
        if rounded := f.get("rounded_tower.vision"):
            yield Race("The tower with bf16_attention", rounded, f["their_tower.vision"])
    if f := results.get("stock"):
        yield Race("One layer's experts", f["Experts.seconds"], f["QMoE.seconds"], "QMoE", 3)
        yield Race("One projection", f["Linear.seconds"], f["MatMulNBits.seconds"], "MatMulNBits")
    if f := results.get("variants"):
        two = f.get("two threads.step") or f[next(n for n in f if n.endswith(".step"))]
        yield Race("Whole step on two threads", two, f["one thread.step"], "one thread", 1.8)


def _limits(results: Results) -> Iterator[tuple[str, str, str]]:
    if f := results.get("whole"):
        peak = f"{f['peak.int8'] / 1e9:,.0f} Gop/s, {f['peak.memory'] / 1e9:.0f} GB/s"
        yield "The machine's int8 peak and memory bandwidth", peak, ""
        for logits, target in (("peaked", "50%"), ("flat", "")):
            step, entropy = f[f"{logits}.step"], f[f"{logits}.entropy"]
            share = STEP_OPERATIONS / step / f["peak.int8"]
            name = f"Step of 30 layers, {logits} logits ({entropy:.1f} nats)"
            yield name, f"{step:.2f} s, {share:.1%} of peak", target
        yield "Prefill of 30 layers", f"{f['peaked.prefill']:.2f} s", ""
        yield "Start to ready, from the page cache", f"{f['ready']:.1f} s", "under 10 s"
        yield "Peak resident memory, with weights", f"{f['resident'] / 1e9:.1f} GB", "20 GB"
    if f := results.get("peers"):
        yield "Python's share of a step of 6 layers", f"{f['peaked.python']:.1%}", "under 2%"
    if f := results.get("tower"):
        sizes = f"{f['280.bytes'] / 1e6:.0f} MB, {f['1120.bytes'] / 1e6:.0f} MB"
        yield "The tower's memory at 280 and 1,120 tokens", sizes, "linear"
    if f := results.get("export"):
        name = "Export of 30 layers, as 5 times that of 6"
        yield name, f"{5 * f['seconds'] / 60:.1f} minutes", "under 15"


def tables(results: Results) -> Iterator[str]:
    yield "| | gemkiln | Peer | Its time | Ratio | Target |\n|---|---|---|---|---|---|"
    for race in races(results):
        times = f"{race.ours:.3g} s | {race.peer} | {race.theirs:.3g} s"
        yield f"| {race.name} | {times} | {race.ratio:.2f} | {race.target or ''} |"
    yield "\n| | Figure | Target |\n|---|---|---|"
    yield from (f"| {' | '.join(row)} |" for row in _limits(results))
    if f := results.get("variants"):
        yield "\n| Seconds | Step | Layers | Head | Prefill |\n|---|---|---|---|---|"
        for name in dict.fromkeys(key.split(".")[0] for key in f):
            parts = (f"{f[f'{name}.{part}']:.2f}" for part in ("step", "layers", "head", "prefill"))
            yield f"| {name} | {' | '.join(parts)} |"


def chart(results: Results) -> str:
    """An SVG with a bar for each ratio, and a tick at its target."""
    rows, left, pitch = [*races(results)], 350, 26
    unit = 340 / max(max(race.ratio, race.target or 0) for race in rows)
    height = pitch * (len(rows) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 750 {height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="750" height="{height}" fill="white"/>',
        f'<text x="{left}" y="20" font-weight="bold">Times as fast (a tick is the target)</text>',
    ]
    for index, race in enumerate(rows):
        top, width = pitch * index + 36, race.ratio * unit
        end = left + max(width, (race.target or 0) * unit)
        label = f"{race.name} / {race.peer}"
        lines += [
            f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{top}" width="{width:.0f}" height="17" fill="#6aa5dc"/>',
            f'<text x="{end + 6:.0f}" y="{top + 13}">{race.ratio:.2f}</text>',
        ]
        if race.target:
            at = left + race.target * unit
            lines.append(f'<rect x="{at:.0f}" y="{top - 3}" width="2" height="23"/>')
    return "\n".join([*lines, "</svg>\n"])
