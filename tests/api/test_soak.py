import json
import sys

import pytest

from tests.support.tools import ROOT, run


@pytest.mark.slow
def test_a_short_soak_ends_with_solo_replies_and_flat_memory():
    """The script exits with 1 on any failure."""
    short = ["--requests", 200, "--warm-up", 300, "--compared", 100]
    report = json.loads(run(sys.executable, ROOT / "benchmarks/soak.py", *short).stdout)
    assert set(report["outcomes"]) == {"answered", "hung up", "mistake refused"}
    assert report["outcomes"]["answered"] > 100
