"""The chunked delta rule beside its recurrence and Transformers' chunked form, and how its cost grows with the length.

    python experiments/benchmarks/mixers.py
    python experiments/benchmarks/mixers.py --width=64

Each times a forward and a backward pass on one core of a CPU, since training gives each core rows of its own. The
default width of a head is that of Qwen3-Next.
"""

import argparse
import functools
import os
import statistics
import time
import timeit
from collections.abc import Callable

import numpy as np
from harness import Run, race, script

HEADS, LENGTH = 4, 2048


def inputs(length: int, width: int) -> list[np.ndarray]:
    """Queries, keys, values, log α and β."""
    rng = np.random.default_rng(0)
    query, key, value = rng.normal(size=(3, 1, HEADS, length, width))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    log_decay, beta = rng.uniform(-0.1, 0, (1, HEADS, length)), rng.uniform(0, 1, (1, HEADS, length))
    return [x.astype(np.float32) for x in (query, key, value, log_decay, beta)]


def ours(function: str, arrays: list[np.ndarray]) -> tuple[Callable[[], object], int]:
    """One pass, and the bytes of its arguments, results and scratch."""
    import jax

    from transformer_jax import ops

    on_device = jax.device_put(arrays)
    program = jax.jit(jax.grad(lambda x: (getattr(ops, function)(*x)[0] ** 2).sum())).lower(on_device).compile()
    memory = program.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return lambda: jax.block_until_ready(program(on_device)), size


def transformers(arrays: list[np.ndarray]) -> Callable[[], object]:
    import torch
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    torch.set_num_threads(1)
    tensors = [torch.tensor(x).transpose(1, 2).contiguous().requires_grad_() for x in arrays]
    return lambda: torch.autograd.grad((torch_chunk_gated_delta_rule(*tensors)[0] ** 2).sum(), tensors)


def contest(name: str, length: int, width: int) -> None:
    """Prints its tokens for each second of the CPU's time, and for our own functions its bytes for each token."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    arrays = inputs(length, width)
    once, size = (transformers(arrays), 0) if name == "Transformers" else ours(name, arrays)
    _, *seconds = timeit.repeat(once, timer=time.process_time, number=1, repeat=8)
    print(length / statistics.median(seconds), size / length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--contestant", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        return contest(options.contestant[0], int(options.contestant[1]), options.width)
    sizes = {}

    def timed(name: str, length: int) -> tuple[float, Run]:
        run = script("mixers.py", f"--width={options.width}", "--contestant", name, length)
        rate, sizes[length] = map(float, run.output.split())
        return rate, run

    names = "chunked_delta_rule", "delta_rule", "Transformers"
    title = f"{HEADS} heads of width {options.width}, length {LENGTH:,}: tokens/s"
    race(title, {name: functools.partial(timed, name, LENGTH) for name in names}, options.rounds)
    by_length = {f"length {n:,}": functools.partial(timed, names[0], n) for n in (512, 5120)}
    race("The chunked delta rule: tokens/s", by_length, options.rounds)
    print(f"Bytes for each token: {sizes[512]:,.0f} at length 512, and {sizes[5120]:,.0f} at length 5,120")


if __name__ == "__main__":
    main()
