"""llama.cpp as a peer, through its own llama-bench."""

import json
import subprocess
from pathlib import Path

from .turns import Samples
from .worker import PROMPT_TOKENS, TIMED_TOKENS


def time_peer(program: Path, model: Path, threads: int) -> Samples:
    """Tokens per second. The prefill comes first, and its warm-up reads all the weights."""
    sizes = ["-p", str(PROMPT_TOKENS), "-n", str(TIMED_TOKENS), "-r", "2", "-t", str(threads)]
    done = subprocess.run(
        [program, "-m", model, *sizes, "-o", "json"], stdout=subprocess.PIPE, check=False
    )
    if done.returncode:
        raise SystemExit(f"{program} could not time {model}; see above.")
    return {
        "prefill.rate" if test["n_prompt"] else "tokens.rate": test["samples_ts"]
        for test in json.loads(done.stdout)
    }
