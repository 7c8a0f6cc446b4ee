"""Qwen3.5-27B as published, without its weights."""

import json

from gemkiln.bundle import contract
from gemkiln.scheduler.memory.fitting import least_plan
from gemkiln_export.checkpoint.folder import Checkpoint
from gemkiln_export.checkpoint.tensors import Stored
from gemkiln_export.families import family_in
from gemkiln_export.generated.checkpoint import generated_checkpoint
from gemkiln_export.generated.hybrid import qwen_27b
from gemkiln_export.plan import bundle_size, plan_bundle
from tests.support import published


class Listed(dict):
    def names(self):
        return self.keys()

    def find(self, name, _):
        return self.get(name)


def test_the_published_config_and_tensors_are_accounted_for():
    folder = published.shared("checkpoints/qwen3.5-27b")
    model = family_in(folder, "27B").describe(folder, {}, {})
    assert model.text == qwen_27b().text
    rows = map(str.split, (folder / "tensors.derived.tsv").read_text().splitlines()[1:])
    tensors = Listed({name: Stored(kind, tuple(json.loads(shape))) for name, kind, shape in rows})
    checkpoint = Checkpoint(**vars(generated_checkpoint(model)) | {"tensors": tensors})
    assert 20e9 < plan_bundle(checkpoint, "q4").size < 24e9


def test_the_plan_fits_it_at_q4_on_a_40_gb_a100():
    model = qwen_27b()
    plan = least_plan(model, bundle_size(model, "q4", "cuda"), "q4", "cuda")
    plan = plan.fitted(40_000_000_000, None, None)
    assert plan.context >= 32_768
    assert plan.slots >= 4
    assert plan.pages[contract.RECURRENT] >= 3 * plan.slots
    assert round(contract.recurrent_page_bytes(model.text.delta_net) / 1e6) == 191
