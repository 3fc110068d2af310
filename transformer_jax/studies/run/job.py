"""One run of a study, in a worker: it trains, measures, and writes `result.json`."""

import dataclasses
import logging
import pathlib
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from etils import epath

from transformer_jax.config import Config
from transformer_jax.config.fields import require
from transformer_jax.data.corpus import Corpus, find_corpus
from transformer_jax.errors import Diverged
from transformer_jax.files import to_path, write_json
from transformer_jax.model.flops import flops_per_token
from transformer_jax.model.parameters import count_parameters
from transformer_jax.parallel.devices import usable_cores
from transformer_jax.storage.checkpoints import Checkpoints
from transformer_jax.storage.lock import Busy
from transformer_jax.storage.provenance import code_record
from transformer_jax.studies.plan.arms import Inputs
from transformer_jax.studies.plan.inputs import weights_digest
from transformer_jax.studies.plan.planner import Result
from transformer_jax.studies.run.scoring import measure
from transformer_jax.studies.run.store import read_or_nothing
from transformer_jax.training import loop
from transformer_jax.training.init_from import load_start
from transformer_jax.training.logging.metrics import read_metrics, series
from transformer_jax.training.train import run_training

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """`scored` has the fingerprint of each metric. Without any, the weights are not kept."""

    config: Config
    folder: str
    inputs: Inputs
    fingerprint: str
    scored: dict[str, str]
    task_files: dict[str, str]


class _Stopwatch:
    """The median time of a step, which leaves out compilation, evaluation, pauses and restarts.

    A worker with one core counts processor time, so that it does not matter what else that core has to do.
    """

    def __init__(self, path: epath.Path, steps: int, tell: Callable[[int], None]) -> None:
        self._path, self._last_step, self._tell = path, steps, tell
        self._on_one_core = jax.default_backend() == "cpu" and usable_cores() == 1
        self._moments: list[float] = []
        self._tokens, self._told = 0, time.monotonic()

    def __call__(self, step: int, tokens: int) -> None:
        self._moments.append(time.process_time() if self._on_one_core else time.perf_counter())
        self._tokens += tokens
        if time.monotonic() > self._told + 1:
            self._told = time.monotonic()
            self._tell(step)
        # Before the last checkpoint, after which no step would be left to measure.
        if step == self._last_step and len(self._moments) > 1:
            a_step = statistics.median(b - a for a, b in zip(self._moments, self._moments[1:], strict=False))
            speed = {"seconds": a_step * step, "tokens_per_second": self._tokens / len(self._moments) / a_step}
            write_json(self._path, speed | {"clock": "processor" if self._on_one_core else "wall"})


def _hardware() -> str:
    devices, facts = jax.devices(), pathlib.Path("/proc/cpuinfo")
    if devices[0].platform != "cpu":
        return f"{len(devices)} x {devices[0].device_kind}"
    named = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    return f"{usable_cores()} core{'s' * (usable_cores() > 1)} of {named[1] if named else platform.machine()}"


def _require_unchanged(job: Job, corpus: Corpus) -> None:
    inputs = job.inputs
    same = corpus.fingerprints() == inputs.texts and corpus.fingerprints((inputs.split,)) == inputs.scored_texts
    require(
        same and weights_digest(load_start(job.config)[1]) == inputs.weights,
        "A file of the corpus, or the model to start from, has changed since the study read it.",
        "Run the command again.",
    )


def _train(job: Job, folder: epath.Path, tell: Callable[[int], None]) -> Result:
    config = job.inputs.resolved(job.config)
    with loop.watched(_Stopwatch(folder / "speed.json", config.train.steps, tell)):
        while True:
            try:
                run_training(job.config, folder)
                break
            except Busy:  # The worker of a study that was killed is still saving.
                time.sleep(1)
    losses = series(read_metrics(folder), "dev_loss")[1]
    return {
        "dev_loss": min(losses[-1:] if config.train.average_last else losses, default=None),
        "parameters": count_parameters(config.model),
        "flops": flops_per_token(config) * config.batch_rows * config.data.max_length * config.train.steps,
        **{"seconds": None, "tokens_per_second": None} | read_or_nothing(folder / "speed.json"),
        "tokenizer": job.inputs.tokenizer,
        "hardware": _hardware(),
    }


def _note_code(folder: epath.Path) -> list[dict[str, Any]]:
    """Every version of the code that has worked on this run."""
    stamp = read_or_nothing(folder / "run.json")
    if (now := code_record()) not in stamp.setdefault("code", []):
        stamp["code"].append(now)
        write_json(folder / "run.json", stamp)
    return stamp["code"]


def perform(job: Job, tell: Callable[[int], None]) -> None:
    """`tell` hears now and then which step training has reached."""
    folder, config = to_path(job.folder), job.config
    result = read_or_nothing(folder / "result.json")
    is_trained = result.get("fingerprint") == job.fingerprint and "counts" in result
    if is_trained and not Checkpoints(folder).steps():
        logger.warning("The checkpoints are gone, so the run is trained again to be scored.")
        is_trained = False
    result = {key: x for key, x in result.items() if key not in ("reason", "time")} if is_trained else {}
    code = [*result.get("code", []), *(one for one in _note_code(folder) if one not in result.get("code", []))]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = find_corpus(config, scratch)
        _require_unchanged(job, corpus)
        try:
            result = (result or _train(job, folder, tell)) | {"status": "done"}
        except Diverged as error:
            result = {"status": "diverged", "reason": error.cause}
        if job.scored and result["status"] == "done":
            decode = dataclasses.replace(job.inputs.resolved(config).decode, bleu_tokenizer=job.inputs.bleu_tokenizer)  # type: ignore[arg-type]
            found = measure(
                dataclasses.replace(config, decode=decode),
                folder,
                corpus,
                job.inputs.split,
                [*job.scored],
                job.task_files,
            )
            found["scored"] = job.scored
            result |= found | {key: result.get(key, {}) | found[key] for key in ("counts", "scores", "scored")}
    plugins = read_or_nothing(folder / "run.json").get("recipe", {}).get("plugins", {})
    write_json(
        folder / "result.json", result | {"fingerprint": job.fingerprint, "code": code, "plugins": plugins}, None
    )
    if not job.scored:
        (folder / "checkpoints").rmtree(missing_ok=True)
