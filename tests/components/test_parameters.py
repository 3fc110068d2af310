"""What follows from a parameter's declaration, for components that the package has never seen."""

import jax
import numpy as np
import pytest

from tests.helpers import random_parameters, small_model
from transformer_jax.config import Config, DataConfig, preset
from transformer_jax.model.flops import flops_per_token, program_digest
from transformer_jax.model.parameters import declarations, flatten
from transformer_jax.parallel.sharding import Cuts
from transformer_jax.training.optimizer import make_optimizer

pytestmark = pytest.mark.usefixtures("plugged")
MLP = "decoder/layers/feed_forward/"


def config_with(**changes):
    return Config(small_model(encoder_layers=0, **changes), DataConfig(max_length=64))


def test_plain_flax_gets_a_role_and_axes_and_a_declaration_is_kept():
    found = flatten(declarations(config_with(mlp="assorted").model))
    assert {name.removeprefix(MLP): (one.role, one.axes[1:]) for name, one in found.items() if MLP in name} == {
        "DenseGeneral_0/kernel": ("matrix", (None, "mlp", "embed")),
        "DenseGeneral_0/bias": ("bias", (None, None)),
        "boxed": ("matrix", ("mlp", "embed")),
        "gain": ("bias", (None,)),
        "odd": ("matrix", ("embed", "mlp")),
        "table": ("embedding", ("vocab", None)),
    }


def test_a_mesh_cuts_them_and_their_moments_and_warns_of_a_large_one_that_it_cannot():
    mesh = {"parallel.strategy": "mesh", "parallel.fsdp": 2, "parallel.tensor": 2}
    cuts = Cuts(config_with(mlp="narrow", settings={"narrow.width": 6}).override(mesh))
    assert cuts(f"parameters/{MLP}Dense_0/kernel", (2, 16, 6)) == [None, "fsdp", "tensor"]
    assert cuts(f"optimizer/0/mu/{MLP}Dense_1/kernel", (2, 6, 16)) == [None, "tensor", "fsdp"]
    assert cuts(f"optimizer/0/row_sums/{MLP}Dense_1/kernel", (2, 6)) == [None, None] and not cuts.warnings()
    (warning,) = Cuts(config_with(mlp="assorted").override(mesh)).warnings()
    assert f"{MLP}odd" in warning and not Cuts(config_with(mlp="assorted")).warnings()


def updates(config, gradients):
    optimizer = make_optimizer(config, 1.0)
    return flatten(
        jax.jit(lambda g, p: optimizer.update(g, optimizer.init(p), p)[0])(gradients, random_parameters(config.model))
    )


def test_muon_orthogonalises_each_experts_matrix():
    config = config_with(mlp="moe", decoder_layers=1, settings={"moe.count": 4}).override({"train.optimizer": "muon"})
    found = updates(config.override({"train.muon_rate_ratio": 1}), random_parameters(config.model, seed=1))
    sizes = np.linalg.svd(found[f"{MLP}down"], compute_uv=False)
    assert sizes.shape == (1, 4, 16) and sizes.min() > 0.6 and sizes.max() < 1.25


@pytest.mark.parametrize(
    ("settings", "on_widening"),
    [
        ({"train.optimizer": "muon"}, 1),
        ({"train.optimizer": "muon", "muon.decay": "scaled"}, 3 * 2),
        ({"train.optimizer": "muon", "muon.decay": "muon_rate"}, 3),
        ({"train.optimizer": "nadamw"}, 1),
    ],
)
def test_decay_goes_by_role_and_muons_is_by_default_independent_of_shape_and_ratio(settings, on_widening):
    config = config_with(mlp="narrow", decoder_layers=1, settings={"narrow.width": 64})
    parameters = random_parameters(config.model)
    found = updates(config.override(settings | {"train.weight_decay": 0.1}), jax.tree.map(np.zeros_like, parameters))
    expected = -0.1 * on_widening * flatten(parameters)[f"{MLP}Dense_0/kernel"]
    np.testing.assert_allclose(found[f"{MLP}Dense_0/kernel"], expected, rtol=1e-5)
    assert not found[f"{MLP}Dense_0/bias"].any()


def test_flops_are_counted_from_what_a_component_computes():
    attentions, matrices = 6 + 2 * 6, 18 * 4 * 512**2 + 12 * 2 * 512 * 2048 + 37000 * 512
    assert flops_per_token(preset("base").sized()) == 6 * (matrices + attentions * 2 * 512 * 256)
    dense, experts = flops_per_token(config_with()), flops_per_token(config_with(mlp="dense/moe"))
    assert experts - dense == 6 * (2 * 16 * 24 + 16 * 8)  # A second expert, and the router.


def test_a_setting_that_no_component_reads_leaves_the_program_as_it_is():
    def digest(**changes):
        return program_digest(config_with(mlp="narrow", decoder_layers=1, **changes).model)

    assert digest() == digest(d_ff=8) != digest(position_base=9.0)


def test_the_products_of_an_objectives_own_head_count():
    plain, with_head = config_with(), config_with().override({"train.objective": "multi_token"})
    assert flops_per_token(with_head) - flops_per_token(plain) == 6 * 16 * (16 + 23)
