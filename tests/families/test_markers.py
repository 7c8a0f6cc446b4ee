from gemkiln.families import CHAT_FORMATS
from tests.support.tools import ROOT


def test_no_marker_is_spelled_outside_the_families():
    markers = {marker for kind in CHAT_FORMATS.values() for marker in kind.markers.all}
    sources = [
        path
        for package in ("appliance/gemkiln", "exporters", "ui")
        for suffix in ("py", "js")
        for path in (ROOT / package).rglob(f"*.{suffix}")
        if "families" not in path.relative_to(ROOT).parts
    ]
    assert len(sources) > 100
    found = [(p.name, m) for p in sources for m in markers if m in p.read_text("utf-8")]
    assert found == []
