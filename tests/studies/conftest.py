import json

import numpy as np
import pytest

from tests.helpers import as_flags, write_lines
from transformer_jax.data.demo import demo_pairs
from transformer_jax.files import write_json
from transformer_jax.storage.provenance import code_record
from transformer_jax.studies import ablate
from transformer_jax.studies.plan.planner import plan_study
from transformer_jax.studies.report import writers
from transformer_jax.studies.run.store import Results


@pytest.fixture
def small(tiny, tmp_path):
    """A language model, which compiles the least, with files of its own."""
    files = {f"data.{split}_{side}": "" for split in ("train", "dev") for side in ("source", "target")}
    for split, count in (("train", 50), ("dev", 13)):
        files[f"data.{split}_text"] = write_lines(tmp_path / split, [text for text, _ in demo_pairs(split)[:count]])
    changes = {"model.encoder_layers": 0, "data.tokenizer": "char", "data.vocab_size": 320, "parallel.cpu_devices": 0}
    return tiny.override(files | changes)


@pytest.fixture
def pretend(cli, small, tmp_path, monkeypatch):
    """`ablate`, with made-up results in place of the workers'. It gives the report, and the runs that had work done."""
    worked = []

    def run_study(found, assignment, workdir, *_):
        results = Results(workdir, found.study.metrics)
        while runs := assignment.open_runs(plan_study(found.study, found.arms, results), results):
            for run in runs:
                worked.append(f"{'scored' if results(run).get('trained') else 'trained'} {run.name}")
                rng = np.random.default_rng(int(run.fingerprint, 16))
                counts = np.stack([rng.normal(20 / run.arm.size**0.2, 1, 9), np.full(9, 10)], axis=1).tolist()
                result = {"status": "done", "fingerprint": run.fingerprint, "code": [code_record()], "seconds": 1.0}
                result |= {"parameters": run.arm.parameters, "tokenizer": run.arm.inputs.tokenizer}
                result |= {"dev_loss": rng.normal(2, 0.1), "counts": dict.fromkeys(found.study.metrics, counts)}
                result["scored"] = {name: run.scoring_fingerprint(name) for name in found.study.metrics}
                write_json(results.make_room(run) / "result.json", result)

    def command(*flags, status=0, drawn=False, base=None):
        worked.clear()
        with monkeypatch.context() as patch:
            patch.setattr(ablate, "run_locally", run_study)
            if not drawn:
                patch.setattr(writers, "write_files", lambda *_: None)
            flags = [*(base or as_flags(small)), *["--seeds=1"] * ("--seeds" not in str(flags)), *flags]
            output = cli("ablate", "--json", f"--workdir={tmp_path}/s", *flags, status=status)
        return output.err if status else (json.loads(output.out), list(worked))

    return command
