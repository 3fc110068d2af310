"""Our task files as tasks of lm-evaluation-harness, which reads them with its own code."""

import gzip
import json
import os
import pathlib

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

_ACCURACY = {"metric": "acc", "aggregation": "mean", "higher_is_better": True}
# Those of last words and of pairs are the harness's own for LAMBADA and BLiMP.
_KINDS = {
    "query": {"doc_to_text": "query", "doc_to_target": "gold", "doc_to_choice": "choices", "target_delimiter": ""},
    "sentence_good": {"doc_to_text": "", "doc_to_target": 0, "doc_to_choice": "{{[sentence_good, sentence_bad]}}"},
    "text": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
    },
}


def in_harness(model, paths, limit=None):
    """For each file the harness's accuracy, and for each of its examples the log-probability of each choice."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask

    tasks = []
    for number, path in enumerate(map(pathlib.Path, paths)):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        records = [json.loads(line) for line in content.splitlines()[:limit]]
        kind = next(config for key, config in _KINDS.items() if key in records[0])
        config = {
            "task": f"task{number}",
            "output_type": "multiple_choice",
            "test_split": "test",
            "metric_list": [_ACCURACY],
        }
        config["custom_dataset"] = lambda records=records, **_: {"test": datasets.Dataset.from_list(records)}
        tasks.append(ConfigurableTask(config=config | kind))
    found = lm_eval.evaluate(model, {task.config.task: task for task in tasks}, bootstrap_iters=0)
    return [
        (
            found["results"][name]["acc,none"],
            [[score for score, _ in one["filtered_resps"]] for one in found["samples"][name]],
        )
        for name in (task.config.task for task in tasks)
    ]
