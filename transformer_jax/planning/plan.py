"""What a run will cost, worked out from shapes. No weight is allocated."""

import collections
import logging
import math
from typing import Any

from transformer_jax.config import Config
from transformer_jax.model.flops import flops_per_token
from transformer_jax.model.parameters import count_active_parameters, declarations, flatten
from transformer_jax.parallel.chips import CHIPS, Chip, chip_of
from transformer_jax.parallel.sharding import Cuts, check_mesh
from transformer_jax.planning.topology import compiled_memory, slice_devices
from transformer_jax.training.init_from import as_it_will_run
from transformer_jax.training.memory import advice, estimate_memory

logger = logging.getLogger(__name__)


def _component(name: str) -> str:
    stack, *rest = name.split("/")
    if not rest:
        return "embedding" if stack == "tokens" else "output layer"
    part = rest[1] if rest[0].startswith("layers") else "final_norm" if rest[0] == "final_norm" else "positions"
    return f"{stack} {'norms' if part.endswith('norm') else part.replace('_', '-')}"


def parameters_by_component(config: Config) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for name, declared in flatten(declarations(config.model)).items():
        counts[_component(name)] += declared.size
    return dict(sorted(counts.items()))


def _estimate(config: Config, devices: int, chip: Chip, utilisation: float) -> dict[str, Any]:
    components, memory = parameters_by_component(config), estimate_memory(config, devices)
    tokens = config.train.steps * config.batch_rows * config.data.max_length
    flops = flops_per_token(config)
    return {
        "parameters": sum(components.values()),
        "active_parameters": count_active_parameters(config.model),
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


def plan_run(config: Config, topology: str, devices: int, utilisation: float) -> dict[str, Any]:
    """With a topology, the TPU compiler gives the memory and says whether it fits."""
    config = as_it_will_run(config)
    chips = slice_devices(topology) if topology else []
    devices = len(chips) or devices or math.lcm(8, config.parallel.group)
    check_mesh(config, devices)
    for warning in [] if chips else Cuts(config).warnings():  # With chips, the mesh gives them.
        logger.warning(warning)
    kind = chips[0].device_kind if chips else "TPU v5 lite"
    plan: dict[str, Any] = {"chip": kind} | _estimate(
        config, devices, chip_of(kind) or CHIPS["TPU v5 lite"], utilisation
    )
    if chips:
        fits, size = compiled_memory(config, chips)
        plan |= {"fits": fits, "compiled": size is not None, "bytes_per_device": size or plan["bytes_per_device"]}
    fits = plan.get("fits", plan["bytes_per_device"] <= plan["bytes_available"])
    return plan | {"advice": [] if fits else advice(config, plan["bytes_by_use"], plan["bytes_available"], devices)}
