"""Shares out a machine's cores or accelerators among workers, without starting JAX on them."""

import importlib.util
import math
import os
import subprocess
import sys
from typing import NamedTuple

from transformer_jax.config import ParallelConfig
from transformer_jax.config.fields import require

_PROBE = "import jax; d = jax.local_devices(); print(d[0].platform, len(d), d[0].device_kind)"
_WORKER_BYTES, _BYTES_A_PARAMETER = 1.3e9, 64  # About what training takes on a CPU.
_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}


class Machine(NamedTuple):
    cores: list[int]
    platform: str = "cpu"
    chips: int = 0
    kind: str = "cpu"
    memory: float = math.inf  # Of the host, in bytes.


class Share(NamedTuple):
    """What one worker may use."""

    cores: list[int]
    environment: dict[str, str]


def this_machine() -> Machine:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))
    cpu = Machine(cores, memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu"))):
        return cpu
    # A process that has looked at the chips holds them until it ends.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, env=environment)
    require(
        probe.returncode == 0,
        f"JAX cannot start on this machine's accelerators: {probe.stderr.strip().rpartition(chr(10))[2]}",
        "End the process that holds them, or set JAX_PLATFORMS=cpu.",
    )
    platform, count, kind = probe.stdout.splitlines()[-1].split(" ", 2)
    return cpu if platform == "cpu" else Machine(cores, platform, int(count), kind)


def default_jobs(machine: Machine, parallel: ParallelConfig, parameters: int = 0) -> int:
    """One run for each core or chip, or for each group of them that a run is told to take, as far as memory goes."""
    group = parallel.group
    if machine.chips:
        return max(1, machine.chips // group)
    fitting = machine.memory / (_WORKER_BYTES + _BYTES_A_PARAMETER * parameters)
    return max(1, int(min(len(machine.cores) // (parallel.cpu_devices or group), fitting)))


def _part(items: list[int], job: int, jobs: int, group: int = 1) -> list[int]:
    """Equal parts, so that runs can be compared by their time. With more jobs than items, they take turns."""
    each = max(group, len(items) // jobs // group * group)
    return items[(start := job % max(1, len(items) // each) * each) : start + each]


def _chips(machine: Machine, job: int, jobs: int, group: int) -> dict[str, str]:
    chips = _part(list(range(machine.chips)), job, jobs, group)
    if jobs == 1 or not machine.chips:
        return {}
    if machine.platform == "tpu":
        require(
            jobs * len(chips) <= machine.chips and len(chips) in _TPU_BOUNDS,
            f"{machine.chips} TPU chips cannot be shared among {jobs} runs.",
            "Choose --jobs so that each gets 1, 2 or 4.",
        )
        bounds = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_BOUNDS[len(chips)]}
        return bounds | {"TPU_VISIBLE_CHIPS": ",".join(map(str, chips)), "TPU_PROCESS_PORT": str(8476 + job)}
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(machine.chips)))).split(",")
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if jobs * len(chips) > machine.chips else {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[chip] for chip in chips)} | shared


def shares(machine: Machine, jobs: int, parallel: ParallelConfig) -> list[Share]:
    group = parallel.group
    return [Share(_part(machine.cores, job, jobs), _chips(machine, job, jobs, group)) for job in range(jobs)]
