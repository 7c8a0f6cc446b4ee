import re
import shutil

import pytest

from gemkiln.options import CHAT_OPTIONS
from tests.support.small_models import picture
from tests.support.tools import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("python", "files", "drafting", "tools"))]
)
def test_the_python_examples_run_and_print_what_they_show(
    page, bundles, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("GEMKILN_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundles(), tmp_path / "models/diffusiongemma")
    picture(30, 20).save("receipt.jpg")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
        printed = capsys.readouterr().out
        assert printed.strip()
        assert all(shown in printed for shown in re.findall(r"print.*  # (.*)", example))


def test_every_option_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in CHAT_OPTIONS if f"`{name}`" not in page] == []
