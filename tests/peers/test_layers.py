"""Parts that no family here has, against other libraries' layers with our weights copied in."""

import jax
import numpy as np
import pytest

from tests.helpers import FAMILIES, random_parameters, small_model
from transformer_jax.model import Sequences, Transformer, to_variables

pytestmark = pytest.mark.peers

IDS = [2, 5, 0, 11, 6, 6, 17, 4, 21, 9]


def traced(ids=IDS, **changes):
    """The parameters of each layer, and what it recorded. Under post-norm, its attention reads the layer's input."""
    config = small_model(**{"encoder_layers": 0, "positions": "none", "biases": False} | changes)
    variables = to_variables(random_parameters(config), config)
    run = jax.jit(
        lambda v: Transformer(config).apply(v, Sequences.from_lists([ids]), mutable=["intermediates", "losses"])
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


def mixed(attention, layer=0, **changes):
    """A mixer's parameters, input and output, on a text of several chunks."""
    ids = np.random.default_rng(0).integers(23, size=75).tolist()
    parameters, sown, _ = traced(ids, attention=attention, decoder_layers=layer + 1, **changes)
    x = sown[f"layer_{layer - 1}"]["output"][0] if layer else sown["input"][0]
    return parameters[f"layer_{layer}"]["self_attention"], tensor(x), sown[f"layer_{layer}"]["self_attention_update"][0]


def matrices(own, *names):
    return np.concatenate([own[name]["kernel"].T for name in names])


def filters(own, *names):
    return np.concatenate([own[f"{name}_convolution"]["weights"].T for name in names])[:, None]


def assert_same_output(found, expected):
    assert abs(found).mean() > 0.1
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4, rtol=0)


DELTA_SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}
DELTA_SIZES |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
DELTA_SIZES |= {"linear_key_head_dim": 16, "linear_value_head_dim": 6}


def delta_weights(own):
    decay = {"A_log": own["decay"]["log_rate"], "dt_bias": own["decay"]["bias"]}
    return decay | {"conv1d.weight": filters(own, "query", "key", "value")}


def test_gated_deltanet_is_that_of_qwen3_next():
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    own, x, found = mixed("gated_deltanet", d_k=16, d_v=6)

    def head_by_head(*parts):
        return np.concatenate([part["kernel"].T.reshape(4, -1, 16) for part in parts], axis=1).reshape(-1, 16)

    weights = delta_weights(own) | {"norm.weight": own["norm"]["scale"], "out_proj.weight": matrices(own, "output")}
    weights["in_proj_qkvz.weight"] = head_by_head(own["query"], own["key"], own["value"], own["gate"])
    weights["in_proj_ba.weight"] = head_by_head(own["beta"], own["decay"]["step"])
    assert_same_output(found, copy(qwen.Qwen3NextGatedDeltaNet(qwen.Qwen3NextConfig(**DELTA_SIZES), 0), weights)(x))


def test_gated_deltanet_with_negative_eigenvalues_is_that_of_olmo_hybrid():
    from transformers.models.olmo_hybrid import modeling_olmo_hybrid as olmo

    own, x, found = mixed("gated_deltanet", d_k=16, d_v=6, settings={"gated_deltanet.negative_eigenvalues": True})
    names = "query", "key", "value", "beta", "gate", "output"
    weights = delta_weights(own) | {f"{name[0]}_proj.weight": matrices(own, name) for name in names}
    weights |= {"a_proj.weight": matrices(own["decay"], "step"), "o_norm.weight": own["norm"]["scale"]}
    config = olmo.OlmoHybridConfig(**DELTA_SIZES, linear_allow_neg_eigval=True)
    assert_same_output(found, copy(olmo.OlmoHybridGatedDeltaNet(config, 0), weights)(x))


def test_mamba2_is_that_of_transformers():
    from transformers.models.mamba2 import modeling_mamba2 as mamba

    own, x, found = mixed("mamba2", settings={"mamba2.state_size": 16})
    convolved = "value", "key", "query"
    weights = {
        "in_proj.weight": np.concatenate([matrices(own, "gate", *convolved), matrices(own["decay"], "step")]),
        "conv1d.weight": filters(own, *convolved),
        "conv1d.bias": np.concatenate([own[f"{name}_convolution"]["bias"] for name in convolved]),
        "A_log": own["decay"]["log_rate"],
        "dt_bias": own["decay"]["bias"],
        "D": own["skip"],
        "norm.weight": own["norm"]["scale"],
        "out_proj.weight": matrices(own, "output"),
    }
    config = mamba.Mamba2Config(hidden_size=16, num_heads=4, head_dim=8, state_size=16, n_groups=1, chunk_size=32)
    assert_same_output(found, copy(mamba.Mamba2Mixer(config, 0), weights)(x))


def test_the_short_convolution_is_that_of_lfm2():
    from transformers.models.lfm2 import modeling_lfm2 as lfm2

    own, x, found = mixed("short_conv")
    weights = {"in_proj.weight": matrices(own, "key", "query", "value"), "out_proj.weight": matrices(own, "output")}
    weights["conv.weight"] = own["convolution"]["weights"].T[:, None]
    assert_same_output(found, copy(lfm2.Lfm2ShortConv(lfm2.Lfm2Config(hidden_size=16), 0), weights)(x))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_differential_attention_is_that_of_diffllama(kv_heads):
    import torch
    from transformers.models.diffllama import modeling_diffllama as diffllama

    own, x, found = mixed("differential", 1, positions="rotary", sinusoid_layout="split", num_kv_heads=kv_heads)
    weights = {f"{name[0]}_proj.weight": matrices(own, name) for name in ("query", "key", "value", "output")}
    weights |= dict(zip(["lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2"], own["lambdas"], strict=True))
    config = diffllama.DiffLlamaConfig(
        hidden_size=16, num_attention_heads=4, num_key_value_heads=kv_heads, attn_implementation="eager"
    )
    angles = diffllama.DiffLlamaRotaryEmbedding(config)(x, torch.arange(75)[None])
    attention = copy(diffllama.DiffLlamaAttention(config, 1), weights)
    assert_same_output(found, attention(x, angles, torch.full((1, 1, 75, 75), -torch.inf).triu(1))[0])
