"""What was begun with a released preset goes on under the same command, however the preset is tuned."""

import pytest

from tests.helpers import random_bundle
from transformer_jax.config import UserError, preset
from transformer_jax.files import to_path
from transformer_jax.storage.description import Description
from transformer_jax.studies import folder
from transformer_jax.studies.design import make_study
from transformer_jax.training.workdir import resumed

RELEASED = {"model.dropout": 0.15, "train.steps": 1650, "train.weight_decay": 0.05, "decode.length_penalty": 1.0}


def test_a_run_keeps_the_values_it_began_with_unless_flags_say_otherwise(tmp_path):
    tokenizer = random_bundle().tokenizer
    saved = Description("run", preset("multi30k").override(RELEASED).sized(tokenizer.size), tokenizer)
    assert resumed(preset("multi30k"), saved, tmp_path).config == saved.config
    longer = resumed(preset("multi30k").override({"train.steps": 2200}), saved, tmp_path).config
    assert longer == saved.config.override({"train.steps": 2200})
    with pytest.raises(UserError, match=r"model.dropout \(0.15 there, 0.2 here\)"):
        resumed(preset("multi30k").override({"model.dropout": 0.2}), saved, tmp_path)


def test_a_study_keeps_its_baseline_and_its_variants(tiny, tmp_path):
    files = {name: value for name, value in tiny.flat().items() if name.startswith(("data.train_", "data.dev_"))}
    plan = {"preset": "multi30k", "baseline": files, "vary": {"model.dropout": [0.2]}}
    begun = folder.register(make_study(plan | {"baseline": files | RELEASED}), to_path(tmp_path))
    (tmp_path / "runs/baseline/seed-0/checkpoints").mkdir(parents=True)
    assert folder.register(folder.as_begun(plan, to_path(tmp_path)), to_path(tmp_path)) == begun
    assert [variant.changes for variant in begun.variants] == [{}, {"model.dropout": 0.2}]
