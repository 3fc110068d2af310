"""The study's end of its worker processes."""

import multiprocessing
import os
import pathlib
import subprocess
import sys
from typing import Any

import transformer_jax
from transformer_jax.config import ModelConfig
from transformer_jax.studies.run.hardware import Share
from transformer_jax.studies.run.plugins import PackedPlugins

_DEFAULTS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "TF_CPP_MIN_LOG_LEVEL": "3"}
_MOST_ARCHITECTURES = 8  # A process keeps all that it has compiled, so after this many it makes way for a new one.


class Worker:
    """A share of the machine. Its process starts when it is first needed, and again after it has ended."""

    def __init__(self, share: Share, packed: PackedPlugins) -> None:
        self._share, self._plugins = share, packed
        self._process: subprocess.Popen[bytes] | None = None
        self.compiled: set[ModelConfig] = set()

    def _start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        # The same copy of the package as here, however it was found, and whatever the current folder holds.
        root, path = pathlib.Path(transformer_jax.__file__).parents[1], os.environ.get("PYTHONPATH", "")
        found = (
            {} if root.name.endswith("-packages") else {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), path]))}
        )
        arguments = str(theirs.fileno()), ",".join(map(str, self._share.cores))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-X", "utf8", "-m", "transformer_jax.studies.run.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env=_DEFAULTS | dict(os.environ) | found | self._share.environment,
            )
        self.connection.send(self._plugins)

    def give(self, job: Any) -> None:
        architecture = job.config.model
        if self._process and (
            self._process.poll() is not None or len(self.compiled | {architecture}) > _MOST_ARCHITECTURES
        ):
            self.end()
        self.compiled.add(architecture)
        try:
            if not self._process:
                self._start()
            self.connection.send(job)
        except OSError:
            if not self._process:  # Otherwise it has just died, which `receive` will say.
                raise

    def receive(self) -> tuple[str, Any]:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            return "died", self.end()

    def ask_to_end(self) -> None:
        if self._process:
            self.connection.close()

    def end(self) -> int | None:
        """Its exit status. A run that is training is saved first."""
        self.ask_to_end()
        status = self._process.wait() if self._process else None
        self._process, self.compiled = None, set()
        return status
