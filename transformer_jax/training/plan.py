"""What a run will cost, worked out from shapes. No weight is allocated."""

import collections
import math
from typing import Any

import jax

from transformer_jax.config import Config
from transformer_jax.model.parameters import flatten, parameter_shapes
from transformer_jax.parallel.strategies import check_mesh, cuts
from transformer_jax.training.costs import CHIPS, Chip, chip_of, flops_per_token
from transformer_jax.training.fine_tuning import as_it_will_run
from transformer_jax.training.step import initial_state, micro_batch_rows
from transformer_jax.training.topology import compiled_memory, slice_devices


def _component(name: str) -> str:
    stack, *rest = name.split("/")
    if not rest:
        return "embedding" if stack == "tokens" else "output layer"
    part = rest[1] if rest[0] == "layers" else rest[0]
    return f"{stack} {'norms' if part.endswith('norm') else part.replace('_', '-')}"


def parameters_by_component(config: Config) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for name, leaf in flatten(parameter_shapes(config.model)).items():
        counts[_component(name)] += math.prod(leaf.shape)
    return dict(sorted(counts.items()))


def _activation_bytes(config: Config, devices: int) -> int:
    """A rough count of what the backward pass keeps, after Korthikanti et al. 2022."""
    model, tensor, length = config.model, config.parallel.tensor, config.data.max_length
    rows = min(micro_batch_rows(config, "tpu"), -(-config.batch_rows * tensor // devices))
    width = 2 if model.dtype == "bfloat16" else 4
    scores = 4 * model.num_heads * length * (model.attention_kernel == "xla")
    attention = width * (2 * model.d_model + 2 * model.num_heads * (model.key_size + model.value_size)) + scores
    layer = attention * (2 if model.has_encoder else 1) + width * 2 * (model.d_model + model.d_ff)
    layers = model.encoder_layers + model.decoder_layers
    kept = layers * width * model.d_model + layer if model.remat else layers * layer
    return (rows * length * kept + 8 * min(rows * length, 4096) * model.vocab_size) // tensor


def estimate_memory(config: Config, devices: int) -> dict[str, int]:
    """Bytes on each device. The state is exact, and the activations an estimate."""
    state = jax.eval_shape(lambda: initial_state(config))
    axes = {"fsdp": config.parallel.fsdp, "tensor": config.parallel.tensor}

    def size(tree: Any) -> int:
        return sum(
            4 * math.prod(leaf.shape) // math.prod(axes[axis] for axis in cuts(name, leaf.shape, axes) if axis)
            for name, leaf in flatten(tree).items()
        )

    return {
        "parameters": size(state.parameters),
        "gradients": 2 * size(state.parameters),  # One micro-batch's, and their running sum.
        "optimizer": size(state.optimizer),
        "activations": _activation_bytes(config, devices),
    }


def _estimate(config: Config, devices: int, chip: Chip, utilisation: float) -> dict[str, Any]:
    components, memory = parameters_by_component(config), estimate_memory(config, devices)
    tokens = config.train.steps * config.batch_rows * config.data.max_length
    flops = flops_per_token(config)
    return {
        "parameters": sum(components.values()),
        "parameters_by_component": components,
        "flops_per_token": flops,
        "tokens": tokens,
        "total_flops": float(flops * tokens),
        "devices": devices,
        "utilisation": utilisation,
        "hours": flops * tokens / (devices * chip.flops * utilisation) / 3600,
        "bytes_per_device": sum(memory.values()),
        "bytes_by_use": memory,
        "bytes_available": chip.memory,
    }


def _advice(config: Config, plan: dict[str, Any]) -> list[str]:
    """Flags that would make a run smaller on each device, the likeliest help first."""
    model, parallel, devices = config.model, config.parallel, plan["devices"]
    state = plan["bytes_by_use"]["parameters"] * 3 + plan["bytes_by_use"]["optimizer"]
    fsdp = math.gcd(devices // parallel.tensor, model.d_model)
    too_large = state * parallel.fsdp / fsdp > plan["bytes_available"]
    options = {
        "a larger --topology, since the weights and the optimizer alone do not fit": too_large,
        f"--parallel.strategy=mesh --parallel.fsdp={fsdp}": fsdp > parallel.fsdp
        and state > plan["bytes_available"] / 4,
        "--model.remat": not model.remat,
        f"--train.micro_batch_tokens={config.data.max_length * max(1, micro_batch_rows(config, 'tpu') // 4)}": (
            micro_batch_rows(config, "tpu") > 1
        ),
        "--model.dtype=bfloat16": model.dtype != "bfloat16",
        "--model.attention_kernel=splash": model.attention_kernel == "xla" and config.data.max_length >= 1024,
        f"--parallel.strategy=mesh --parallel.tensor={2 * parallel.tensor}": model.kv_heads % (2 * parallel.tensor)
        == 0,
    }
    return [flags for flags, helps in options.items() if helps]


def plan_run(config: Config, topology: str, devices: int, utilisation: float) -> dict[str, Any]:
    """With a topology, the TPU compiler gives the memory and says whether it fits."""
    config = as_it_will_run(config)
    chips = slice_devices(topology) if topology else []
    devices = len(chips) or devices or math.lcm(8, config.parallel.fsdp * config.parallel.tensor)
    check_mesh(config, devices)
    kind = chips[0].device_kind if chips else "TPU v5 lite"
    plan: dict[str, Any] = {"chip": kind} | _estimate(
        config, devices, chip_of(kind) or CHIPS["TPU v5 lite"], utilisation
    )
    if chips:
        fits, size = compiled_memory(config, chips)
        plan |= {"fits": fits, "compiled": size is not None, "bytes_per_device": size or plan["bytes_per_device"]}
    fits = plan.get("fits", plan["bytes_per_device"] <= plan["bytes_available"])
    return plan | {"advice": [] if fits else _advice(config, plan)}
