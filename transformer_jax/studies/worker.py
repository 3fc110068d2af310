"""The process of one run of a study: it trains, measures, and writes `result.json`."""

import dataclasses
import json
import logging
import os
import signal
import sys
import threading
import time

from etils import epath

from transformer_jax.config import Config
from transformer_jax.errors import Diverged, Stopped, UserError
from transformer_jax.files import to_path, write_json
from transformer_jax.parallel.devices import keep_compilations
from transformer_jax.storage.lock import Busy
from transformer_jax.studies.measuring import measure
from transformer_jax.training.job import run_training


def _stop_with_parent() -> None:
    """The study holds the other end of standard input, which closes however the study dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _work(config: Config, folder: epath.Path) -> None:
    while True:
        try:
            run_training(config, folder)
        except Busy:  # The worker of a study that was killed is still saving.
            time.sleep(1)
        except Diverged as error:
            return write_json(folder / "result.json", {"status": "diverged", "reason": error.cause})
        else:
            return write_json(folder / "result.json", {"status": "done", **measure(config, folder)}, indent=None)


def main(job: str) -> int:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    logger = logging.getLogger("transformer_jax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    keep_compilations()
    given = json.loads(job)
    config = dataclasses.replace(Config.from_dict(given["settings"]), explicit=frozenset(given["explicit"]))
    try:
        _work(config, to_path(given["folder"]))
    except (UserError, Stopped) as error:
        logger.error(str(error))
        return 75 if isinstance(error, Stopped) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
