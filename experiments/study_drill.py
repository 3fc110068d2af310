"""Two checks of real, tuned studies of a very small language model on Tiny Shakespeare.

python experiments/study_drill.py kills: killed at random moments, a study ends with the table of an undisturbed one.
python experiments/study_drill.py twins: two equal variants with different seeds, each tuned anew, show no difference.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SETTINGS = {
    "model.decoder_layers": 1, "model.d_model": 32, "model.d_ff": 64, "model.num_heads": 2, "data.max_length": 32,
    "train.steps": 150, "train.batch_tokens": 256, "train.warmup_steps": 10, "train.learning_rate": 0.02,
    "train.eval_every": 0, "train.checkpoint_every": 30,
}  # fmt: skip
RATE = "train.learning_rate"


def start(workdir: Path) -> subprocess.Popen[bytes]:
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    flags += ["--preset=shakespeare", "--vary=train.weight_decay=0.5", f"--tune={RATE}", "--jobs=2"]
    with open(f"{workdir}.log", "ab") as log:
        command = [sys.executable, "-m", "transformer_jax", "ablate", *flags, f"--workdir={workdir}"]
        return subprocess.Popen(command, stdout=log, stderr=log, process_group=0)


def table(workdir: Path) -> list[dict[str, Any]]:
    """Every figure of the finished study but its times."""
    if start(workdir).wait():
        sys.exit(Path(f"{workdir}.log").read_text())
    rows = json.loads((workdir / "report.json").read_text())["variants"]
    return [{key: value for key, value in row.items() if key not in ("seconds", "tokens_per_second")} for row in rows]


def checkpoints(workdir: Path) -> set[Path]:
    with contextlib.suppress(FileNotFoundError):  # One was deleted meanwhile.
        return set(workdir.glob("runs/*/*/checkpoints/*"))
    return set()


def kill_once(workdir: Path, rng: random.Random) -> str:
    """The whole job, the command alone, or one worker: in start-up, or some time after a save has begun."""
    before, study = checkpoints(workdir), start(workdir)
    victim = rng.choice(["all", "all", "command", "worker"])
    while (victim == "worker" or rng.random() < 0.9995) and study.poll() is None and not checkpoints(workdir) - before:
        time.sleep(0.02)
    time.sleep(rng.uniform(0, rng.choice([0.2, 6])))
    if study.poll() is not None:
        return "none, as the study had ended"
    if victim == "worker":
        for worker in Path(f"/proc/{study.pid}/task/{study.pid}/children").read_text().split()[:1]:
            os.kill(int(worker), signal.SIGKILL)
        time.sleep(rng.uniform(1, 4))
    with contextlib.suppress(ProcessLookupError):
        (os.kill if victim == "command" else os.killpg)(study.pid, signal.SIGKILL)
    study.wait()
    return victim


def kills(folder: Path, count: int) -> bool:
    undisturbed, rng = table(folder / "undisturbed"), random.Random(0)
    victims = [kill_once(folder / "killed", rng) for _ in range(count)]
    same = table(folder / "killed") == undisturbed
    print(f"Killed: {', '.join(victims)}. The tables are {'identical' if same else 'DIFFERENT'}.")
    return same


def twins(folder: Path, count: int) -> bool:
    """`ablate` refuses such a study, so this one is put together from the stages. Each variant is the baseline anew."""
    import dataclasses

    from transformer_jax.files import to_path
    from transformer_jax.studies.plan.inputs import InputReader
    from transformer_jax.studies.plan.planner import plan_study
    from transformer_jax.studies.plan.variants import design_study
    from transformer_jax.studies.report.summary import analyse
    from transformer_jax.studies.run import hardware
    from transformer_jax.studies.run.local import Assignment, run_locally
    from transformer_jax.studies.run.store import Results
    from transformer_jax.studies.spec import Variant, baseline_of, make_study

    plans, workdir = [], to_path(folder)
    for number in range(count + 1):
        settings = SETTINGS | {"train.seed": 100 * number, "train.checkpoint_every": 0}
        request = {"preset": "shakespeare", "baseline": settings, "vary": {"train.beta1": [0.5]}, "tune": {RATE: []}}
        found = design_study(study := make_study(request, baseline_of(request)), InputReader(workdir / "cache"))
        name = f"seeds from {100 * number}"
        arms = [dataclasses.replace(found.arms[0], variant=Variant(name, {"train.seed": 100 * number}))]
        run_locally(found._replace(arms=arms), Assignment([name], study.seeds), workdir, hardware.this_machine(), 0)
        plans += plan_study(study, arms, results := Results(workdir, study.metrics))
    rows = analyse(study, plans, results)[0]
    for row in rows:
        entry = row["metrics"][study.primary]
        tested = f", p (Holm) {entry['p_holm']:.2f}: {row['verdict']}" if "p_holm" in entry else ""
        print(f"{row['name']}: rate {row['tuned'][RATE]['chosen']}, {entry['mean']:.3f} ± {entry['std']:.3f}{tested}")
    return all(row["verdict"] == "undecided" for row in rows[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drill", choices=["kills", "twins"])
    parser.add_argument("--count", type=int, help="Of kills, 8 by default, or of twins, 1 by default.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        drill, count = (kills, 8) if options.drill == "kills" else (twins, 1)
        sys.exit(not drill(Path(folder), options.count or count))


if __name__ == "__main__":
    main()
