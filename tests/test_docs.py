import re
import shutil

import pytest

from gemkiln.options import Options
from tests.support.small_models import picture
from tests.support.tools import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_example_runs(page, bundles, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GEMKILN_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundles(), tmp_path / "models/diffusiongemma")
    picture(30, 20).save("receipt.jpg")
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.strip()


def test_every_option_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in Options.model_fields if f"`{name}`" not in page] == []
