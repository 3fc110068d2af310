"""Times a study of 2 variants x 3 rates x 3 seeds of a tiny model, from an empty compilation cache.

python experiments/benchmarks/study.py [OTHER_CHECKOUT]

With the path of another checkout, it runs the same study there too, and prints the ratio.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import harness

STUDY = [
    *("--preset=shakespeare", "--model.decoder_layers=2", "--model.d_model=64", "--model.d_ff=192"),
    *("--data.max_length=64", "--train.steps=400", "--train.batch_tokens=1024", "--seeds=3", "--grid"),
    *("--vary=model.norm_placement=pre,post", "--vary=train.learning_rate=0.005,0.0087,0.015"),
]


def timed(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ.update(
            PYTHONPATH=str(checkout), TRANSFORMER_JAX_CACHE=scratch, TRANSFORMER_JAX_DATA=str(harness.DATA.resolve())
        )
        # -P keeps the current folder, which may be another checkout, off the path.
        run = harness.python("-P", "-m", harness.OURS, "ablate", *STUDY, f"--workdir={scratch}/study", "--json")
    rows = json.loads(run.output)["variants"]
    scores = ", ".join(f"{row['metrics']['bits_per_byte']['mean']:.3f}" for row in rows)
    print(
        f"{checkout}: {sum(row['seeds'] for row in rows)} runs in {run.seconds:.0f} s. Bits per byte: {scores}",
        flush=True,
    )
    return run.seconds


if __name__ == "__main__":
    ours = timed(Path(__file__).resolve().parents[2])
    for other in sys.argv[1:]:
        print(f"This checkout takes {ours / timed(Path(other).resolve()):.2f} of that time.")
