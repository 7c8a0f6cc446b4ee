"""Runs the named checks, and prints a line of JSON for each."""

import json
import sys
from collections.abc import Sequence

from gemkiln.backends.cuda.checks import fault_of


def main(names: Sequence[str]) -> None:
    for name in names:
        try:
            print(json.dumps({"name": name, "fault": fault_of(name)}), flush=True)
        except Exception as error:
            print(json.dumps({"name": name, "fault": f"it could not run: {error}"}), flush=True)
            return  # the fault may have spoilt the GPU for this process


if __name__ == "__main__":
    main(sys.argv[1:])
