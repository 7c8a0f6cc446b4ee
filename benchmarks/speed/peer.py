"""llama.cpp as a peer, through its own llama-bench."""

import json
import subprocess
from pathlib import Path

from .turns import Samples
from .worker import PROMPT_TOKENS, TIMED_TOKENS


def time_peer(program: Path, model: Path, threads: int) -> Samples:
    """Tokens per second. The prefill comes first, and its warm-up reads all the weights."""
    sizes = [
        "-p",
        str(PROMPT_TOKENS),
        "-n",
        f"{TIMED_TOKENS},{TIMED_TOKENS}",
        "-r",
        "1",
        "-t",
        str(threads),
    ]
    done = subprocess.run(
        [program, "-m", model, *sizes, "-o", "json"], stdout=subprocess.PIPE, check=False
    )
    if done.returncode:
        raise SystemExit(f"{program} could not time {model}; see above.")
    tests = json.loads(done.stdout)
    return {
        "prefill.rate": [test["avg_ts"] for test in tests if test["n_prompt"]],
        "tokens.rate": [test["avg_ts"] for test in tests if not test["n_prompt"]],
    }
