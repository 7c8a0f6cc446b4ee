"""`gemkiln bench --drafter`"""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gemkiln.backends.choice import target_for
from gemkiln.cli.console import progress_bar, say
from gemkiln.diagnostics.timing import TimedAppliance, time_decoding
from gemkiln.store.opening import open_bundle

COLUMNS = {
    "acceptance_length": "Acceptance length",
    "plain_tokens_per_second": "Plain tokens/s",
    "drafted_tokens_per_second": "Drafted tokens/s",
    "drafting_speed_up": "Speed-up",
}


def compare_drafters(
    model: str | Path,
    sources: Sequence[str],
    prompts: Sequence[str],
    *,
    tokens: int,
    drafts: int | None,
    device: str,
    threads: int | None,
) -> list[dict[str, Any]]:
    """The model as it is stored, and then with each drafter. All are checked before any runs."""
    from gemkiln_export.add_drafter import find_drafter
    from gemkiln_export.drafters.checkpoint import check_fit
    from gemkiln_export.trial import trial_bundle

    def measure(folder: Path, name: str) -> dict[str, Any]:
        say(f"Measuring: {name}")
        with TimedAppliance(folder, device, threads=threads) as appliance:
            return {"drafter": name, **time_decoding(appliance, prompts, tokens, drafts)}

    bundle = open_bundle(model, starter_target=target_for(device))
    drafters = [find_drafter(source) for source in sources]
    for drafter in drafters:
        check_fit(drafter.model, drafter.source.name, bundle.model.text)
    own = bundle.manifest.drafter
    rows = [measure(bundle.folder, f"{own.source.name} (stored)" if own else "no drafter")]
    for drafter in drafters:
        with ExitStack() as kept:
            with progress_bar("Exporting the drafter", in_bytes=True) as update:
                trial = trial_bundle(bundle.folder, drafter, update)
                folder = kept.enter_context(trial)
            rows.append(measure(folder, drafter.source.name))
    return rows


def print_comparison(rows: Sequence[dict[str, Any]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    print("  ".join([*COLUMNS.values(), "Drafter"]))
    for row in rows:
        cells = (f"{row[name] or '-':>{len(title)}}" for name, title in COLUMNS.items())
        print("  ".join([*cells, row["drafter"]]))
