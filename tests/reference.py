"""The papers' equations in float64 NumPy, one sentence and one head at a time. It shares no code with the product."""

import math
import types

import numpy as np

FUNCTIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}
GATED = {"reglu": "relu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "swiglu": "silu"}


def pair(c, i, width):
    return [2 * i, 2 * i + 1] if c.sinusoid_layout == "interleaved" else [i, i + width // 2]


def sinusoid(c, pos):
    encoding = np.zeros(c.d_model)
    for i in range(c.d_model // 2):
        angle = pos / c.position_base ** (2 * i / c.d_model)
        encoding[pair(c, i, c.d_model)] = math.sin(angle), math.cos(angle)
    return encoding


def rotary(c, x):
    x, width = x.copy(), x.shape[1]
    for pos in range(len(x)):
        for i in range(width // 2):
            z = complex(*x[pos, pair(c, i, width)]) * np.exp(1j * pos / c.position_base ** (2 * i / width))
            x[pos, pair(c, i, width)] = z.real, z.imag
    return x


def bucket(c, i, j, causal):
    count = c.relative_buckets if causal else c.relative_buckets // 2
    distance, exact = abs(i - j), count // 2
    if distance >= exact:
        share = math.log(distance / exact) / math.log(c.relative_max_distance / exact)
        distance = min(count - 1, exact + int(share * (count - exact) + 1e-9))
    return distance + (count if j > i and not causal else 0)


# What a position scheme adds to the score of query i and key j.
BIASES = {
    "alibi": lambda c, table, head, i, j, causal: -(2 ** (-8 * (head + 1) / c.num_heads)) * abs(i - j),
    "relative": lambda c, table, head, i, j, causal: table[bucket(c, i, j, causal), head],
}


def linear(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def norm(c, p, x):
    if c.norm == "rms":
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + c.norm_epsilon) * p["scale"]
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + c.norm_epsilon) * p["scale"] + p.get(
        "bias", 0
    )


def attention(c, p, x, memory, causal, table):
    own, groups, heads = memory is None, c.num_kv_heads or c.num_heads, []
    queries = np.split(linear(p["query"], x), c.num_heads, axis=1)
    keys, values = (np.split(linear(p[name], x if own else memory), groups, axis=1) for name in ("key", "value"))
    for head, q in enumerate(queries):
        k, v = keys[head * groups // c.num_heads], values[head * groups // c.num_heads]
        if c.qk_norm:
            q, k = norm(c, p["query_norm"], q), norm(c, p["key_norm"], k)
        if own and c.positions == "rotary":
            q, k = rotary(c, q), rotary(c, k)
        scores = q @ k.T / (math.sqrt(q.shape[1]) if c.attention_scale else 1)
        for i, j in np.ndindex(scores.shape) if own else []:
            if (causal and j > i) or (c.window and abs(i - j) >= c.window):
                scores[i, j] = -np.inf
            elif c.positions in BIASES:
                scores[i, j] += BIASES[c.positions](c, table, head, i, j, causal)
        exponentials = np.exp(scores - scores.max(1, keepdims=True))
        heads.append(exponentials / exponentials.sum(1, keepdims=True) @ v)
    return linear(p["output"], np.concatenate(heads, axis=1))


def feed_forward(c, p, x):
    if c.activation in GATED:
        return linear(p["down"], FUNCTIONS[GATED[c.activation]](linear(p["gate"], x)) * linear(p["up"], x))
    return linear(p["down"], FUNCTIONS[c.activation](linear(p["up"], x)))


def select(tree, index):
    return {name: select(x, index) if isinstance(x, dict) else np.float64(x[index]) for name, x in tree.items()}


def at_layer(c, index):
    """The config's values at one layer, where a pattern such as 2/0 repeats."""

    def pick(name, value):
        parts = value.split("/") if isinstance(value, str) else [value]
        return type(getattr(type(c), name))(parts[index % len(parts)])

    return types.SimpleNamespace(**{name: pick(name, value) for name, value in c.to_dict().items()})


def layer_parameters(whole, p, index):
    """Layers with parameters of the same shapes are stored together, in the order in which their kinds first occur."""
    layers = [at_layer(whole, number) for number in range(index + 1)]
    kinds = [(c.d_ff, c.norm, c.activation in GATED) for c in layers]
    group = list(dict.fromkeys(kinds)).index(kinds[index])
    return select(p[f"layers_{group}" if group else "layers"], kinds[:index].count(kinds[index]))


def stack(whole, parameters, name, tokens, memory=None):
    c, p, causal = at_layer(whole, 0), parameters[name], name == "decoder"
    x = parameters["tokens"][tokens] * (math.sqrt(c.d_model) if c.embedding_scale else 1)
    if c.positions == "sinusoidal":
        x = x + [sinusoid(c, pos) for pos in range(len(tokens))]
    if c.positions == "learned":
        x = x + p["positions"][: len(tokens)]
    sublayers = ["self_attention"] + ["cross_attention"] * (memory is not None) + ["feed_forward"] * c.feed_forward
    for index in range(c.decoder_layers if causal else c.encoder_layers):
        c, layer = at_layer(whole, index), layer_parameters(whole, p, index)
        for sublayer in sublayers:
            y = norm(c, layer[f"{sublayer}_norm"], x) if c.norm_placement == "pre" else x
            if sublayer == "feed_forward":
                y = feed_forward(c, layer[sublayer], y)
            else:
                y = attention(
                    c, layer[sublayer], y, memory if sublayer == "cross_attention" else None, causal, p.get("positions")
                )
            x = x + y if c.residual else y
            x = norm(c, layer[f"{sublayer}_norm"], x) if c.norm_placement == "post" else x
    has_final_norm = c.final_norm == "on" or (c.final_norm == "auto" and c.norm_placement == "pre")
    return norm(c, p["final_norm"], x) if has_final_norm else x


def logits(c, parameters, target, source=None):
    parameters = select(parameters, ...)
    memory = stack(c, parameters, "encoder", source) if c.encoder_layers else None
    hidden = stack(c, parameters, "decoder", target, memory) * c.output_scale
    return hidden @ parameters["tokens" if c.tie_embeddings else "logits"].T + (
        parameters["bias"] if c.output_bias else 0
    )
