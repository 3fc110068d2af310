"""Kills a training run at random moments, and checks that it ends with the same bits as an undisturbed one.

python experiments/kill_drill.py --kills=20
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = ["--model.encoder_layers=1", "--model.decoder_layers=1", "--model.d_model=32", "--train.bleu_sentences=0"]


def start(workdir: Path, steps: int) -> subprocess.Popen[bytes]:
    often = ["--train.log_every=1", "--train.checkpoint_every=5", "--train.eval_every=50"]
    command = [sys.executable, "-m", "transformer_jax", "train", "--preset=demo", f"--workdir={workdir}"]
    return subprocess.Popen(
        [*command, *SIZES, *often, f"--train.steps={steps}"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def saving(workdir: Path) -> set[tuple[str, float]]:
    try:
        return {(path.name, path.stat().st_mtime) for path in workdir.glob("checkpoints/*orbax-checkpoint-tmp*")}
    except FileNotFoundError:  # It was renamed meanwhile.
        return set()


def outcome(workdir: Path, steps: int) -> tuple[object, list[tuple[int, float]]]:
    """The checksums of the last weights and optimizer state, and every logged loss."""
    process = start(workdir, steps)
    _, log = process.communicate()
    if process.returncode:
        sys.exit(log.decode())
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    record = json.loads((workdir / f"checkpoints/{steps}/record/record.json").read_text())
    return record["checksums"], [(row["step"], row.get("loss", row.get("dev_loss"))) for row in rows]


def kill_once(workdir: Path, steps: int, rng: random.Random) -> None:
    """In start-up, or at some time after a save has begun: within it or well past it."""
    leftovers, process = saving(workdir), start(workdir, steps)
    if rng.random() < 0.15:
        time.sleep(rng.uniform(0, 6))
    else:
        while process.poll() is None and not saving(workdir) - leftovers:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, rng.choice([0.1, 1.5])))
    if process.poll() is not None:
        sys.exit(f"The run ended before it could be killed: {process.communicate()[1].decode()}")
    process.kill()
    process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        killed, rng, in_saves = Path(folder, "killed"), random.Random(0), 0
        for _ in range(options.kills):
            before = saving(killed)
            kill_once(killed, options.steps, rng)
            in_saves += bool(saving(killed) - before)
        same = outcome(killed, options.steps) == outcome(Path(folder, "undisturbed"), options.steps)
    print(
        f"{options.kills} kills, {in_saves} of them during a save. The runs are {'identical' if same else 'DIFFERENT'}."
    )
    sys.exit(not same)


if __name__ == "__main__":
    main()
