"""How long a preset takes on tokenized Multi30k beside another, and what it scores.

    python experiments/benchmarks/time_to_score.py multi30k-quick multi30k-rotary

Each round trains the first preset with a new seed. The peer trains once, an equal part in each round, and is paused in
between, so both meet the same drift of the machine. A time is that of the whole `train` command, from an empty cache.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DATA, OURS, ours

import transformer_jax
from transformer_jax.config import preset


class Training:
    """A run that trains only while it is asked to."""

    def __init__(self, folder: Path, name: str, seed: int) -> None:
        folder.mkdir()
        self.name, self.seed, self.seconds, self._workdir = name, seed, 0.0, folder / "run"
        self._log = folder / "log"
        text = ["--data.corpus=multi30k-tokenized", "--decode.bleu_tokenizer=none"]
        own = [f"--preset={name}", f"--train.seed={seed}", f"--workdir={self._workdir}"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
        with self._log.open("w") as log:
            command = [sys.executable, "-m", OURS, "train", *text, *own]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.process.send_signal(signal.SIGSTOP)

    def _step(self) -> int:
        is_begun = (self._workdir / "metrics.jsonl").exists()
        return max((row["step"] for row in transformer_jax.metrics(self._workdir)), default=0) if is_begun else 0

    def go(self, until: int | None = None) -> float:
        """The seconds that it takes to get to that step, or to its end."""
        began = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        while until and self.process.poll() is None and self._step() < until:
            time.sleep(1)
        self.process.send_signal(signal.SIGSTOP) if until else self.process.wait()
        if self.process.returncode:
            sys.exit(self._log.read_text())
        self.seconds += (seconds := time.perf_counter() - began)
        return seconds

    def report(self) -> float:
        """Prints its time and scores, and returns its test BLEU."""
        scores = []
        for split in ("val", "test_2016_flickr"):
            stem = DATA / f"multi30k/tokenized/{split}.lc.norm.tok"
            run = ours(
                "evaluate", f"--model={self._workdir}", f"--source={stem}.en", f"--reference={stem}.de", "--json"
            )
            scores.append(json.loads(run.output)["bleu"])
        dev, test = scores
        print(f"{self.name}, seed {self.seed}: {self.seconds / 60:.1f} min, dev {dev:.2f}, test {test:.2f}", flush=True)
        return test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("peer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds, peer_steps, results = options.rounds, preset(options.peer).train.steps, []
    with tempfile.TemporaryDirectory() as folder:
        peer = Training(Path(folder, "peer"), options.peer, 0)
        try:
            for seed in range(rounds):
                run = Training(Path(folder, str(seed)), options.preset, seed)
                results.append((run.go(), run.report()))
                part = peer.go(peer_steps * (seed + 1) // rounds if seed + 1 < rounds else None)
                print(f"Round {seed + 1}: {run.seconds / part / rounds:.2f} of the peer's time.", flush=True)
        finally:
            peer.process.kill()  # A paused process would stay.
        peer.report()
    seconds, bleu = map(statistics.mean, zip(*results, strict=True))
    print(
        f"Mean: {bleu:.2f} BLEU on the test set in {seconds / 60:.1f} min, {seconds / peer.seconds:.2f} of the peer's."
    )


if __name__ == "__main__":
    main()
