"""A model's layers as the page must tell of them: they may differ, and a plugin's may record little."""

import numpy as np

from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import as_text
from transformer_jax.decoding.gates import attention_depths
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.inspection.geometry import Arrays
from transformer_jax.model.building import chosen


def of_layer(trace: Arrays, stack: str, layer: int, name: str) -> np.ndarray | None:
    """What one layer recorded under a name such as `self_attention.weights`, if anything."""
    return trace[f"{stack}.{name}"][layer] if f"{stack}.{name}" in trace else trace.get(f"{stack}.{layer}.{name}")


def is_plugin(layer: ModelConfig, kind: str) -> bool:
    return chosen(kind, layer).plugin is not None


def additions(layer: ModelConfig) -> list[str]:
    """The flags by which its attention is not the paper's."""
    own, values = chosen("attention", layer).settings, dict(layer.settings)
    changed = [f"{flag}={as_text(values[flag])}" for flag, one in own.items() if values[flag] != one.default]
    return [*changed, f"model.mup_width={layer.mup_width}"] if layer.mup_width else changed


def groups(config: ModelConfig, *fields: str) -> list[tuple[str, ModelConfig]]:
    """One layer for each combination of these fields, with words that say which layers have it unless all do."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for number in range(max(config.encoder_layers, config.decoder_layers)):
        alike.setdefault(tuple(getattr(config.layer(number), field) for field in fields), []).append(number)

    def words(numbers: list[int]) -> str:
        return f"{'Layers' if len(numbers) > 1 else 'Layer'} {', '.join(map(str, numbers))}: "

    return [(words(numbers) if len(alike) > 1 else "", config.layer(numbers[0])) for numbers in alike.values()]


def switched_off(runtime: Runtime) -> list[str]:
    """The heads that are masked and the layers that are skipped, named as their flags name them."""
    gates, names = runtime.weights().ablation, []
    for kind in attention_depths(runtime.config.model):
        heads = gates["decoder"].cross_heads if kind == "cross" else gates[kind].self_heads
        names += [f"head {kind}.{layer}.{head}" for layer, head in np.argwhere(np.asarray(heads) == 0)]
    return names + [
        f"layer {stack}.{n}" for stack in gates for n in np.flatnonzero(np.asarray(gates[stack].layers) == 0)
    ]
