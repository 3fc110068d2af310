import jax
import numpy as np
import pytest

from tests.helpers import random_parameters, small_model
from transformer_jax.config import Config, preset
from transformer_jax.model.parameters import flatten
from transformer_jax.training.optimizer import learning_rate, make_optimizer

MODEL = small_model(encoder_layers=0, max_positions=0)


def direction(gradients, **train):
    optimizer = make_optimizer(Config(MODEL).override({f"train.{name}": value for name, value in train.items()}), -1.0)
    return flatten(
        jax.jit(lambda g, p: optimizer.update(g, optimizer.init(p), p)[0])(gradients, random_parameters(MODEL))
    )


@pytest.mark.parametrize("step", [1, 100, 4000, 4001, 100_000])
def test_the_default_rate_is_the_papers(step):
    assert learning_rate(preset("base"), step) == pytest.approx(
        512**-0.5 * min(step**-0.5, step * 4000**-1.5), rel=1e-5
    )


@pytest.mark.parametrize(("schedule", "at_a_quarter"), [("linear", 0.75), ("cosine", 0.8536), ("constant", 1)])
def test_a_schedule_warms_up_and_decays(schedule, at_a_quarter):
    config = Config().override(
        {"train.schedule": schedule, "train.steps": 109, "train.warmup_steps": 10, "train.learning_rate": 1}
    )
    assert [learning_rate(config, step) for step in (5, 10, 35)] == pytest.approx([0.5, 1, at_a_quarter], abs=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_weight_decay_spares_scales_and_biases(optimizer):
    updates = direction(jax.tree.map(np.zeros_like, random_parameters(MODEL)), optimizer=optimizer, weight_decay=0.1)
    assert {name.split("/")[-1] for name, update in updates.items() if abs(update).max() > 0} == {"kernel", "tokens"}


def test_muon_orthogonalises_each_layers_matrix_and_leaves_the_embedding_to_adam():
    gradients = random_parameters(MODEL, seed=1)
    updates = direction(gradients, optimizer="muon", muon_rate_ratio=1)
    sizes = np.linalg.svd(updates["decoder/layers/feed_forward/down/kernel"], compute_uv=False)
    assert sizes.min() > 0.6 and sizes.max() < 1.25
    np.testing.assert_allclose(updates["tokens"], np.sign(gradients["tokens"]), atol=1e-3)


@pytest.mark.parametrize("devices", [2, 4])
def test_devices_that_share_out_muons_work_all_get_the_whole_update(devices):
    model = small_model(encoder_layers=0, decoder_layers=3, max_positions=0)
    config, parameters = Config(model).override({"train.optimizer": "muon"}), random_parameters(model)

    def two_updates(shared_out, _):
        optimizer = make_optimizer(config, 1.0, shared_out=shared_out)
        _, state = optimizer.update(random_parameters(model, seed=1), optimizer.init(parameters), parameters)
        return optimizer.update(random_parameters(model, seed=2), state, parameters)

    alone = jax.jit(two_updates, static_argnums=0)(False, None)
    shared = jax.pmap(two_updates, "data", static_broadcasted_argnums=0)(True, np.arange(devices))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(b, np.broadcast_to(a, b.shape), atol=1e-4), alone, shared)


def test_clipping_scales_the_gradient_to_its_norm():
    updates = direction(random_parameters(MODEL), clip_norm=0.01, epsilon=1000)  # Adam then only divides by 1,000.
    assert np.sqrt(sum((update**2).sum() for update in updates.values())) == pytest.approx(1e-5, rel=1e-3)
