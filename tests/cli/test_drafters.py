"""Choosing among drafters from the command line."""

import json
import shutil

from typer.testing import CliRunner

from gemkiln.cli.main import app as cli
from gemkiln.errors import ExportError
from tests.support import block_drafters as makers


def bench(*words):
    return CliRunner().invoke(cli, ["bench", *map(str, words), "-p", "Hello", "--tokens", "8"])


def test_bench_compares_drafters_and_leaves_the_model_as_it_is(bundles, tmp_path, own_home):
    bundle = shutil.copytree(bundles("gemma4-plain", "q4"), tmp_path / "bundle")
    before = {path.name: path.read_bytes() for path in bundle.iterdir()}
    first, second = (makers.save(case, tmp_path / case) for case in ("z-lab", "specforge"))
    result = bench(bundle, "--drafter", first, "--drafter", second, "--draft-tokens", 2, "--json")
    rows = json.loads(result.stdout)
    assert [row["drafter"] for row in rows] == ["no drafter", str(first), str(second)]
    assert all(row["acceptance_length"] >= 1 and row["drafting_speed_up"] for row in rows[1:])
    assert {path.name: path.read_bytes() for path in bundle.iterdir()} == before
    assert not (own_home / "bench").exists()
    assert bench(bundle, "--drafter", first).stdout.splitlines()[-1].endswith(str(first))


def test_bench_refuses_a_misfit_before_it_measures(bundles, tmp_path):
    misfit = makers.save("z-lab", tmp_path / "misfit", vocab_size=999)
    result = bench(bundles("gemma4-plain", "q4"), "--drafter", misfit)
    assert isinstance(result.exception, ExportError)
    assert "vocabulary is 999" in str(result.exception)
    assert "Measuring" not in result.output
