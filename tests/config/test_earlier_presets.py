"""What was begun with a released preset goes on under the same command, however the preset is tuned."""

import pytest

from tests.helpers import random_bundle
from transformer_jax.config import UserError, preset
from transformer_jax.files import to_path
from transformer_jax.storage.description import Description
from transformer_jax.studies import folder
from transformer_jax.studies.design import make_study
from transformer_jax.training.workdir import resumed

SECOND = {"train.steps": 2200, "train.learning_rate": 0.005, "train.muon_rate_ratio": 3.0, "train.weight_decay": 0.1}
SECOND |= {"train.eval_every": 550, "train.checkpoint_every": 275}
FIRST = SECOND | {"model.dropout": 0.15, "train.steps": 1650, "train.weight_decay": 0.05, "decode.length_penalty": 1.0}
each_release = pytest.mark.parametrize("released", [FIRST, SECOND])


@each_release
def test_a_run_keeps_the_values_it_began_with_unless_flags_say_otherwise(tmp_path, released):
    tokenizer = random_bundle().tokenizer
    saved = Description("run", preset("multi30k").override(released).sized(tokenizer.size), tokenizer)
    assert resumed(preset("multi30k"), saved, tmp_path).config == saved.config
    longer = resumed(preset("multi30k").override({"train.steps": 2400}), saved, tmp_path).config
    assert longer == saved.config.override({"train.steps": 2400})
    with pytest.raises(UserError, match=r"train.learning_rate \(0.005 there, 0.016 here\)"):
        resumed(preset("multi30k").override({"train.learning_rate": 0.016}), saved, tmp_path)


@each_release
def test_a_study_keeps_its_baseline_and_its_variants(tiny, tmp_path, released):
    files = {name: value for name, value in tiny.flat().items() if name.startswith(("data.train_", "data.dev_"))}
    plan = {"preset": "multi30k", "baseline": files, "vary": {"train.learning_rate": [0.016]}}
    begun = folder.register(make_study(plan | {"baseline": files | released}), to_path(tmp_path))
    (tmp_path / "runs/baseline/seed-0/checkpoints").mkdir(parents=True)
    assert folder.register(folder.as_begun(plan, to_path(tmp_path)), to_path(tmp_path)) == begun
    assert [variant.changes for variant in begun.variants] == [{}, {"train.learning_rate": 0.016}]
