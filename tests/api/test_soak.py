import json
import sys

from tests.support.tools import ROOT, run


def test_a_short_soak_ends_with_solo_replies_and_flat_memory():
    """In a process of its own, so that its memory is its own. It exits with 1 on any failure."""
    report = json.loads(run(sys.executable, ROOT / "benchmarks/soak.py", "--requests", 200).stdout)
    assert set(report["outcomes"]) == {"answered", "cancelled", "mistake refused"}
    assert report["outcomes"]["answered"] > 100
