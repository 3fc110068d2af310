"""From the results of a study's runs to the content of its report."""

import statistics
from typing import Any

import numpy as np
from etils import epath

from transformer_jax.evaluation import significance
from transformer_jax.evaluation.statistics import METRICS
from transformer_jax.storage.description import FORMAT_VERSION
from transformer_jax.studies.design import Study, Variant
from transformer_jax.studies.folder import read_result, run_folder
from transformer_jax.training.metrics import read_metrics, series

Result = dict[str, Any]

TITLES = {"bleu": "BLEU", "chrf": "chrF", "perplexity": "Perplexity", "bits_per_byte": "Bits per byte"}


def _row(study: Study, variant: Variant, workdir: epath.Path) -> tuple[dict[str, Any], list[Result]]:
    runs: list[Result] = []
    done: list[Result] = []
    for seed in study.seeds:
        folder = run_folder(workdir, variant, seed)
        result = read_result(folder)
        done += [result] * (result["status"] == "done")
        shown: Result = {name: result[name] for name in ("status", "reason", "scores", "by_length") if name in result}
        runs.append(
            {"seed": seed, **shown, "dev_loss": list(zip(*series(read_metrics(folder), "dev_loss"), strict=True))}
        )
    row: dict[str, Any] = {
        "name": variant.name,
        "changes": variant.changes,
        "seeds": len(done),
        "parameters": done[0]["parameters"] if done else None,
        "tokens_per_second": statistics.median(result["tokens_per_second"] for result in done) if done else None,
        "metrics": {},
        "runs": runs,
    }
    return row, done


def _add_metric(name: str, rows: list[dict[str, Any]], results: list[list[Result]], is_primary: bool) -> None:
    counts = {index: np.array([r["counts"][name] for r in done], float) for index, done in enumerate(results) if done}
    samples = {
        index: significance.sample(x, METRICS[name], significance.resamples(x.shape[1])) for index, x in counts.items()
    }
    tested = {}
    for index, sample in samples.items():
        deviation = float(sample.scores.std(ddof=1)) if len(sample.scores) > 1 else None
        rows[index]["metrics"][name] = entry = {"mean": float(sample.scores.mean()), "std": deviation}
        # A perplexity is per token, so two tokenizers' are not comparable.
        if (
            index
            and 0 in samples
            and (name != "perplexity" or results[index][0]["tokenizer"] == results[0][0]["tokenizer"])
        ):
            difference = significance.compare(sample, samples[0])
            entry |= {"difference": difference.estimate, "low": difference.low, "high": difference.high}
            entry["p_value"] = difference.p_value
            if is_primary and difference.p_value is not None:
                tested[index] = difference
    corrected = significance.holm([difference.p_value or 0 for difference in tested.values()])
    for (index, difference), p_value in zip(tested.items(), corrected, strict=True):
        verdict = {"p_holm": p_value, "significant": p_value < significance.ALPHA}
        rows[index]["metrics"][name] |= verdict | {"detectable": difference.detectable(len(tested))}


def _notes(study: Study, rows: list[dict[str, Any]], done: list[Result]) -> list[str]:
    title, notes = TITLES[study.primary], []
    if done:
        own = "test set. Checkpoints were chosen on the dev set"
        split = (
            own if done[0]["split"] == "test" else "dev set, which also chose the checkpoints, so they are optimistic"
        )
        notes.append(f"Scores are the mean ± standard deviation over seeds, on the {split}.")
    if limits := [
        row["metrics"][study.primary]["detectable"] for row in rows if "p_holm" in row["metrics"].get(study.primary, {})
    ]:
        span = " to ".join(dict.fromkeys(f"{limit:.2g}" for limit in (min(limits), max(limits))))
        notes += [
            "Intervals are 95% t intervals, from the variance between seeds and that of a paired bootstrap over "
            f"sentences. The p-values of {title}, the primary metric, have Holm's correction. * marks p below 0.05.",
            f"The smallest effect that this study could detect, with 80% power, is {span} {title}, depending on the "
            "variant. A difference without a mark is not evidence of none.",
        ]
    if any(row["seeds"] == 1 for row in rows):
        notes.append(
            "With one seed, the effect of a change cannot be told from the luck of the seed. Such a difference has no "
            "interval and no p-value, and supports no conclusion. Use --seeds=3 or more."
        )
    if len({result["tokenizer"] for result in done}) > 1:
        notes.append("Perplexity is per token, so it is not compared between variants whose tokenizers differ.")
    failures = [(row, run) for row in rows for run in row["runs"] if "reason" in run]
    notes += [f"{row['name']}, seed {run['seed']}, {run['status']}: {run['reason']}" for row, run in failures]
    notes += ["Means leave out the runs that failed, which flatters their variants."] * bool(failures)
    return notes + [f"{name} is the same as {twin}." for name, twin in study.aliases.items() if name != twin]


def summarise(study: Study, workdir: epath.Path) -> dict[str, Any]:
    """What `report.json` holds. The other formats show the same."""
    rows, results = (list(column) for column in zip(*(_row(study, v, workdir) for v in study.variants), strict=True))
    for name in study.metrics:
        _add_metric(name, rows, results, name == study.primary)
    done = [result for some in results for result in some]
    facts = ("split", "signature", "versions", "commit", "hardware")
    return {
        "format_version": FORMAT_VERSION,
        "title": study.title,
        "primary": study.primary,
        "metrics": study.metrics,
        "training_length": study.baseline.data.max_length,
        "joined": any(result.get("joined") for result in done),
        **{fact: "; ".join(sorted({result[fact] for result in done if result.get(fact)})) or None for fact in facts},
        "notes": _notes(study, rows, done),
        "variants": rows,
        "baseline": {group: fields for group, fields in study.baseline.to_dict().items() if group != "parallel"},
    }
