"""What is refused before the first step."""

import pytest

import transformer_jax
from tests.helpers import language
from transformer_jax.config import UserError, preset
from transformer_jax.config.resolving import overrides_of, resolve
from transformer_jax.training.preflight import require_no_leak, settings_without_effect

pytestmark = pytest.mark.usefixtures("plugged")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__block": "chunk_mean", "data__max_length": 96}, r"block 'chunk_mean' \(.*faulty.py.* 'causality'"),
        ({"model__mlp": "border", "data__max_length": 40}, "mlp 'border' .* 'causality': the output at token 31"),
        ({"model__attention": "porous"}, "attention 'porous' .* 'packing'"),
    ],
)
def test_a_model_that_cheats_never_trains(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        transformer_jax.train(language(tiny, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_leak_is_judged_at_the_real_length_and_a_translator_may_see_its_whole_source(tiny):
    require_no_leak(language(tiny, model__block="chunk_mean", data__max_length=64).sized())
    require_no_leak(tiny.override({"model.mlp": "narrow"}).sized())
    with pytest.raises(UserError, match="causality"):
        require_no_leak(tiny.override({"model.attention": "clairvoyant"}).sized())


@pytest.mark.parametrize(
    ("changes", "idle"),
    [
        ({"train.optimizer": "adam", "train.weight_decay": 0.1}, ["train.weight_decay"]),
        ({"train.optimizer": "sign", "train.beta2": 0.5}, ["train.beta2"]),
        ({"muon.cautious": True}, ["muon.cautious"]),
        ({"dot_product.qkv_biases": True}, ["dot_product.qkv_biases"]),
        ({"model.attention": "averaging", "model.positions": "rotary"}, ["model.positions"]),
        ({"model.attention": "averaging/dot_product", "model.positions": "rotary"}, []),
        ({"model.mlp": "narrow", "model.activation_dropout": 0.1, "model.d_k": 16}, ["model.activation_dropout"]),
        ({"train.optimizer": "adam", "train.weight_decay": 0.0}, []),
    ],
)
def test_a_given_setting_that_cannot_act_is_found(changes, idle):
    asked = preset("demo").override({"model.encoder_layers": 0} | changes)
    assert list(settings_without_effect(resolve(asked).config, overrides_of(asked))) == idle


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--train.final_rate_ratio=0.5", "train.final_rate_ratio=0.5 can have no effect"),
        ("--model.attention_kernel=splash", "splash cannot run here: it needs a TPU"),
    ],
)
def test_the_command_refuses_it(cli, tmp_path, flag, message):
    assert message in cli("train", "--preset=demo", f"--workdir={tmp_path}/run", flag, status=2).err
    assert not (tmp_path / "run").exists()
