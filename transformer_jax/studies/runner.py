"""Runs a study's runs one after another, each in a process of its own, so that a crash costs one run."""

import collections
import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
from typing import IO

from etils import epath

from transformer_jax.config import Config
from transformer_jax.errors import Stopped
from transformer_jax.files import is_remote, write_json
from transformer_jax.studies.design import Study
from transformer_jax.studies.folder import read_result, run_folder
from transformer_jax.training.stopping import stop_requests

logger = logging.getLogger(__name__)

_STOPPED = "The study is stopped. The same command goes on from there."


def _work(config: Config, run: epath.Path, stop: threading.Event) -> None:
    run.mkdir(parents=True, exist_ok=True)
    (run / "result.json").unlink(missing_ok=True)
    job = {"settings": config.to_dict(), "explicit": sorted(config.explicit), "folder": os.fspath(run)}
    last_lines: collections.deque[str] = collections.deque(maxlen=2)

    def keep_log(output: IO[str]) -> None:
        with contextlib.nullcontext(sys.stderr) if is_remote(run) else open(run / "train.log", "a", 1, "utf-8") as log:
            for line in output:
                log.write(line)
                last_lines.append(line.strip())

    command = [sys.executable, "-X", "utf8", "-m", "transformer_jax.studies.worker", json.dumps(job)]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    ) as worker:
        reader = threading.Thread(target=keep_log, args=[worker.stdout])
        reader.start()
        while worker.poll() is None and not stop.wait(0.1):
            pass
        worker.terminate()
        reader.join()
    if stop.is_set():
        raise Stopped(_STOPPED)
    if not (run / "result.json").exists():
        write_json(
            run / "result.json",
            {"status": "crashed", "reason": f"Exit status {worker.returncode}. {' '.join(last_lines)}"},
        )


def run_study(study: Study, workdir: epath.Path, shard: int, shards: int) -> None:
    """Does this shard's runs that are not finished. One that crashed is tried again, and one that diverged is not."""
    runs = study.runs()[shard::shards]
    with stop_requests() as stop:
        for number, (variant, seed) in enumerate(runs, 1):
            run, config = run_folder(workdir, variant, seed), study.config(variant, seed)
            label = f"[{number}/{len(runs)}] {variant.name}, seed {seed}"
            if read_result(run)["status"] in ("pending", "crashed"):
                logger.info(f"{label}: training. See {run / 'train.log'}")
                _work(config.override({"data.cache_dir": config.data.cache_dir or workdir / "cache"}), run, stop)
            result = read_result(run)
            outcome = result.get("reason") or f"{study.primary} {result['scores'][study.primary]:.3f}"
            logger.info(f"{label}: {result['status']}. {outcome}")
