"""Times a study of 2 variants x 3 rates x 3 seeds of a tiny model, from an empty compilation cache.

python experiments/benchmarks/study.py [--other=CHECKOUT [--third]]
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

import harness

RUNS = 18
STUDY = [
    *("--preset=shakespeare", "--model.decoder_layers=2", "--model.d_model=64", "--model.d_ff=192"),
    *("--data.max_length=64", "--train.steps=400", "--train.batch_tokens=1024", "--seeds=3", "--grid"),
    *("--vary=model.norm_placement=pre,post", "--vary=train.learning_rate=0.005,0.0087,0.015"),
]


def timed(checkout: Path, *flags: str) -> float:
    """Runs that were left out count as much as the fastest that was done, if they are done one after another."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ.update(
            PYTHONPATH=str(checkout), TRANSFORMER_JAX_CACHE=scratch, TRANSFORMER_JAX_DATA=str(harness.DATA.resolve())
        )
        # -P keeps the current folder, which may be another checkout, off the path.
        run = harness.python("-P", "-m", harness.OURS, "ablate", *STUDY, *flags, f"--workdir={scratch}/study", "--json")
        ends = sorted(path.stat().st_mtime for path in Path(scratch).glob("study/runs/*/*/result.json"))
    rows = [row for row in json.loads(run.output)["variants"] if row["seeds"]]
    scores = ", ".join(f"{row['metrics']['bits_per_byte']['mean']:.3f}" for row in rows)
    print(f"{checkout}: {sum(row['seeds'] for row in rows)} runs in {run.seconds:.0f} s. Bits per byte: {scores}")
    if len(ends) == RUNS:
        return run.seconds
    fastest = min(after - before for before, after in itertools.pairwise(ends))
    whole = run.seconds + (RUNS - len(ends)) * fastest
    print(f"At {fastest:.1f} s for each other run, all take {whole:.0f} s.")
    return whole


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, help="Another checkout to time too.")
    parser.add_argument(
        "--third", action="store_true", help="Give the other only a third of the runs, and extrapolate."
    )
    options = parser.parse_args()
    ours = timed(Path(__file__).resolve().parents[2])
    if options.other:
        theirs = timed(options.other.resolve(), *["--shard=0/3"] * options.third)
        print(f"This checkout takes {ours / theirs:.2f} of that time.")
