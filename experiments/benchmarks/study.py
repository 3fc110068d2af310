"""Times a study of 2 variants x 3 rates x 3 seeds of a tiny model, from an empty compilation cache.

python experiments/benchmarks/study.py [--other=CHECKOUT [--sixth]]
"""

import argparse
import contextlib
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
    data = harness.DATA.resolve()
    # Python looks in the current folder first, which may be another checkout.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ.update(PYTHONPATH=str(checkout), TRANSFORMER_JAX_CACHE=scratch, TRANSFORMER_JAX_DATA=str(data))
        run = harness.ours("ablate", *STUDY, *flags, f"--workdir={scratch}/study", "--json")
        ends = sorted(path.stat().st_mtime for path in Path(scratch).glob("study/runs/*/*/result.json"))
    rows = [row for row in json.loads(run.output)["variants"] if row["seeds"]]
    assert sum(row["seeds"] for row in rows) == len(ends), "Some runs failed."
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
        "--sixth", action="store_true", help="Give the other only a sixth of the runs, and extrapolate."
    )
    options = parser.parse_args()
    ours = timed(Path(__file__).resolve().parents[2])
    if options.other:
        theirs = timed(options.other.resolve(), *["--shard=0/6"] * options.sixth)
        print(f"This checkout takes {ours / theirs:.2f} of that time.")
