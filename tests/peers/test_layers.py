"""Parts that no family here has, against other libraries' layers with our weights copied in."""

import jax
import numpy as np
import pytest

from tests.helpers import FAMILIES, random_parameters, small_model
from transformer_jax.model import Sequences, Transformer, to_variables

pytestmark = pytest.mark.peers

IDS = [2, 5, 0, 11, 6, 6, 17, 4, 21, 9]


def traced(**changes):
    """The parameters of each layer, and what it recorded. Under post-norm, its attention reads the layer's input."""
    config = small_model(**{"encoder_layers": 0, "positions": "none", "biases": False} | changes)
    variables = to_variables(random_parameters(config), config)
    run = jax.jit(
        lambda v: Transformer(config).apply(v, Sequences.from_lists([IDS]), mutable=["intermediates", "losses"])
    )
    sown = jax.device_get(run(variables)[1])
    return variables["params"]["decoder"], sown["intermediates"]["decoder"], sown.get("losses")


def tensor(array):
    import torch

    return torch.tensor(np.array(array))


def copy(module, weights):
    module.load_state_dict({name: tensor(x) for name, x in weights.items()}, strict=True)
    return module.eval()


@pytest.mark.parametrize(
    ("setting", "value", "theirs"),
    [
        ("gate", "element", {"gate_values": True}),
        ("gate", "head", {"gate_values": True, "gate_values_headwise": True}),
        ("sinks", True, {"head_learned_sink": True}),
        ("value_residual", True, {"learned_value_residual_mix": True}),
        ("value_embeddings", True, {"learned_value_residual_mix": True}),
    ],
)
def test_an_addition_to_attention_is_that_of_x_transformers(setting, value, theirs):
    from x_transformers import Attention

    parameters, sown, _ = traced(settings={f"dot_product.{setting}": value})
    own, x = parameters["layer_1"]["self_attention"], tensor(sown["layer_0"]["output"][0])
    names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out": "output"}
    plain, other = {f"{name}.weight": own[ours]["kernel"].T for name, ours in names.items()}, None
    if setting == "gate":
        more = {"to_v_gate.weight": own["output_gate"]["kernel"].T}
    elif setting == "sinks":
        more = {"attend.head_attn_sink": own["sink"]}
    else:  # It has no value embeddings, but takes any values to blend in.
        first = sown["input"][0] @ parameters["layer_0"]["self_attention"]["value"]["kernel"]
        blend, other = (
            ("with_first_values", first)
            if setting == "value_residual"
            else ("with_embeddings", own["value_table"][IDS])
        )
        more = {
            "to_value_residual_mix.0.weight": own[blend]["share"]["kernel"].T,
            "to_value_residual_mix.0.bias": [0.0] * 4,
        }
        other = tensor(other).reshape(1, len(IDS), 4, 4).transpose(1, 2)

    sizes, found = (
        {"dim": 16, "dim_head": 4, "heads": 4, "causal": True},
        sown["layer_1"]["self_attention_update"][0],
    )
    expected = copy(Attention(**sizes, **theirs), plain | more)(x, value_residual=other)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
    assert abs(found - copy(Attention(**sizes), plain)(x).detach().numpy()).max() > 0.05


@pytest.mark.parametrize("query_rank", [0, 6])
def test_latent_attention_is_that_of_deepseek_v3(query_rank):
    import torch
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    settings = {"latent.rank": 5, "latent.query_rank": query_rank, "latent.rotary_width": 4}
    sizes = {"d_k": 10, "d_v": 3, "norm": "rms", "norm_epsilon": 1e-6}
    parameters, sown, _ = traced(attention="latent", positions="rotary", settings=settings, **sizes)
    own, x = parameters["layer_0"]["self_attention"], tensor(sown["input"][0])
    config = deepseek.DeepseekV3Config(
        hidden_size=16, num_attention_heads=4, num_key_value_heads=4, kv_lora_rank=5, q_lora_rank=query_rank or None,
        qk_rope_head_dim=4, qk_nope_head_dim=6, v_head_dim=3, attn_implementation="eager",
    )  # fmt: skip
    weights = {"kv_a_proj_with_mqa": own["down"]["kernel"].T, "kv_a_layernorm": own["latent_norm"]["scale"]}
    weights |= {"kv_b_proj": own["up"].T, "o_proj": own["output"]["kernel"].T}
    weights["q_b_proj" if query_rank else "q_proj"] = own["query"]["kernel"].T
    if query_rank:
        weights |= {"q_a_proj": own["query_down"]["kernel"].T, "q_a_layernorm": own["query_norm"]["scale"]}
    attention = copy(deepseek.DeepseekV3Attention(config, 0), {f"{name}.weight": w for name, w in weights.items()})
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(len(IDS))[None])
    expected = attention(x, angles, torch.full((1, 1, len(IDS), len(IDS)), -torch.inf).triu(1))[0]
    np.testing.assert_allclose(sown["layer_0"]["self_attention_update"][0], expected.detach(), atol=1e-5)


def test_the_balancing_loss_is_mixtrals_for_each_chosen_expert():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    _, sown, losses = traced(**FAMILIES["mixtral"] | {"settings": {"moe.count": 5, "moe.balance": 1.0}})
    logits = tensor(sown["layer_1"]["feed_forward"]["routing"][0][0]).log()
    ours = losses["decoder"]["layer_1"]["feed_forward"]["balance"][0].mean()
    assert ours > 1.01 and 2 * ours == pytest.approx(float(load_balancing_loss_func((logits,), 5, 2)), rel=1e-5)
