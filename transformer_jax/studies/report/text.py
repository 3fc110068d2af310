"""What a report says in words: each verdict, the warnings_of, the notes on its table, and a paragraph of methods."""

from collections.abc import Iterator

from transformer_jax.config import Config
from transformer_jax.config.relevance import idle_settings
from transformer_jax.studies.analysis.scaling_laws import HOLDS_WITHIN
from transformer_jax.studies.analysis.significance import MOST_SEEDS, RESAMPLES
from transformer_jax.studies.plan.budgets import COST_TOLERANCE
from transformer_jax.studies.plan.variants import SEARCH_LIMIT
from transformer_jax.studies.report import formatting
from transformer_jax.studies.report.formatting import counted, listed
from transformer_jax.studies.report.summary import Report, Row
from transformer_jax.studies.spec import label

MANY_EPOCHS = 4
_MUON_DECAY_FOLLOWS = {"model.d_ff", "model.d_model", "train.muon_rate_ratio"}

_TRENDS = {
    "grows": "Its multiplier grows with size.",
    "shrinks": "Its multiplier shrinks with size.",
    "holds": f"Its multiplier holds over the sizes, within a factor of {HOLDS_WITHIN}.",
    "undecided": "These runs cannot tell whether its multiplier grows, holds or shrinks with size.",
}
_BUDGETS = {
    "parameters": "Each variant's feed-forward width was adjusted to match the baseline's parameters within 1%.",
    "flops": "Each variant's steps were adjusted to match the baseline's FLOPs, and its schedule with them.",
    "time": "Each variant's steps were adjusted to match the baseline's measured time, and its schedule with them.",
}


def _translates(report: Report) -> bool:
    return report["baseline"]["model"]["encoder_layers"] > 0


def _units(report: Report) -> str:
    return "sentences" if _translates(report) else "blocks of the text"


def _diverged(row: Row) -> int:
    return sum(run["status"] == "diverged" for run in row["runs"])


def _why_undecided(report: Report, row: Row, entry: dict[str, float]) -> str:
    if _diverged(row) or _diverged(report["variants"][0]):
        return "Some seeds diverged, and the others flatter their side."
    if "difference" not in entry:
        return "There are no finished runs to compare."
    if entry["low"] is None:
        return f"One seed decides nothing: it takes {row['seeds_needed']} seeds to begin to tell."
    if row["seeds_needed"]:
        return f"About {row['seeds_needed']} seeds would decide it, if that difference is the true one."
    limits = f"the {report['split']} set{' and the tuning' * bool(report['tune'])}"
    remedy = f"A larger set{' or a finer grid' * bool(report['tune'])} might."
    return f"Even {MOST_SEEDS:,} seeds would not decide it, given the uncertainty of {limits}. {remedy}"


def verdict(report: Report, row: Row) -> str:
    entry = row["metrics"].get(primary := report["primary"], {})
    said = {
        "better": "is better than the baseline",
        "worse": "is worse than the baseline",
        "equivalent": f"is equivalent to the baseline within the margin of {formatting.value(report['margin'])}",
        "undecided": "is undecided",
    }[row["verdict"]]
    amount = f": {report['titles'][primary]} {formatting.difference(report, row, primary)}" * ("difference" in entry)
    sentences = [f"{row['name']} {said}{amount}."]
    if row["verdict"] == "undecided":
        sentences.append(_why_undecided(report, row, entry))
    elif not row["seeds"]:
        sentences.append("It diverged with every seed.")
    if row.get("compute_multiplier", {}).get("value"):
        sentences += [f"Its compute multiplier is {formatting.multiplier(row)}.", _TRENDS[row["trend"]]]
    return " ".join(sentences)


def unequal_budgets(rows: list[Row]) -> Iterator[str]:
    for key, words in {"parameters": "parameters", "flops": "FLOPs", "seconds": "time"}.items():
        ratios = {row["name"]: row[key] / rows[0][key] - 1 for row in rows[1:] if row.get(key) and rows[0].get(key)}
        if unlike := [f"{name} ({ratio:+.0%})" for name, ratio in ratios.items() if abs(ratio) > COST_TOLERANCE]:
            yield f"These differ from the baseline by more than 5% in {words}: {'; '.join(unlike)}."


def repeated_data(rows: list[Row]) -> Iterator[str]:
    if (most := max(row["epochs"] or 0 for row in rows)) > MANY_EPOCHS:
        yield (
            f"The longest runs repeat their training data about {most:,.0f} times. Over so many epochs a model may "
            "gain by resisting overfitting, and not by learning faster."
        )


def warnings_of(report: Report) -> list[str]:
    """What could make the table mislead."""
    rows = report["variants"]
    every = [(f" at size {one['size']:g}", row) for one in report["sizes"] for row in one["variants"]]
    every = every or [("", row) for row in rows]
    said = []
    if not report["tune"]:
        said.append(
            "This study is untuned. No variant was given a search for its own learning rate, so a difference may "
            "only show whom the settings suit. --tune=train.learning_rate makes the comparison fair."
        )
    for where, row in every:
        for field, tuned in row.get("tuned", {}).items():
            if tuned["at_edge"]:
                said.append(
                    f"The best {field} of {row['name']}{where}, {formatting.value(tuned['chosen'])}, is at the edge of "
                    "the values tried. A better one may lie beyond it."
                )
    said += [*unequal_budgets(rows), *repeated_data([row for _, row in every])]
    reshapes = any(row["changes"].keys() & _MUON_DECAY_FOLLOWS or "model.d_ff" in row["matched"] for row in rows)
    is_scaled = report["baseline"].get("components", {}).get("muon.decay") == "scaled"
    if reshapes and is_scaled and report["baseline"]["train"]["weight_decay"]:
        said.append(
            "Muon's weight decay grows with a matrix's shape and with train.muon_rate_ratio, so some variants also "
            "differ in their decay. --muon.decay=independent keeps it the same."
        )
    if len(report["packages"]) > 1:
        said.append(
            f"This table mixes runs made by {len(report['packages'])} different versions of the package's code"
            f"{f' (commits {commit})' if (commit := report['commit']) else ''}. A new --workdir gives all the same."
        )
    if "; " in (report["hardware"] or ""):
        said.append("The runs had different hardware, so their times cannot be compared.")
    if report["sizes"] and rows[0]["seeds"] and not any(row["compute_multiplier"]["value"] for row in rows[1:]):
        said.append("There are no compute multipliers: they need a baseline whose loss falls from size to size.")
    if any(row["seeds"] == 1 for row in rows):
        said.append(
            "With one seed, the effect of a change cannot be told from the luck of the seed. Such a difference has no "
            "interval and no p-value, and supports no conclusion. Use --seeds=3 or more."
        )
    failures: dict[tuple[str, str, str], list[int]] = {}
    for where, row in every:
        for run in (run for run in row["runs"] if "reason" in run):
            failures.setdefault((row["name"] + where, run["status"], run["reason"]), []).append(run["seed"])
    said += [f"{name}, seed {listed(seeds)}, {status}: {why}" for (name, status, why), seeds in failures.items()]
    said += ["Means leave out the runs that failed, which flatters their variants."] * bool(failures)
    return said + [f"The earlier variant {name} is left out. {why}" for name, why in report["left_out"].items()]


def duplicates(same_as: dict[str, dict[str, str]]) -> list[str]:
    return [f"{name} is the same as {x['of']}{': ' * bool(x['reason'])}{x['reason']}." for name, x in same_as.items()]


def notes(report: Report) -> list[str]:
    """How to read the table."""
    rows, title = report["variants"], report["titles"][report["primary"]]
    split = "test set. Checkpoints were chosen on the dev set"
    if report["split"] != "test":
        tuned = " and the tuned values" * bool(report["tune"])
        split = f"dev set, which also chose the checkpoints{tuned}, so they are optimistic"
    said = [f"Scores are the mean ± standard deviation over seeds, on the {split}."]
    said += [f"The table is of the largest size, {one['size']:g}." for one in report["sizes"][-1:]]
    entries = [row["metrics"].get(report["primary"], {}) for row in rows]
    if limits := [entry["detectable"] for entry in entries if "p_holm" in entry]:
        span = " to ".join(dict.fromkeys(f"{limit:.2g}" for limit in (min(limits), max(limits))))
        said += [
            f"Intervals are 95% t intervals, and are not corrected for the number of variants. The p-values of {title} "
            "have Holm's correction, so an interval may exclude 0 where p is above 0.05. Verdicts go by the corrected "
            "p, and * marks one below 0.05.",
            f"The smallest effect that this study could detect, with 80% power, is {span} {title}. Undecided is not "
            f"evidence of no effect{'' if report['margin'] else ': --margin lets a study show equivalence'}.",
        ]
    if report["clock"]:
        clock = "processor seconds on one core" if report["clock"] == "processor" else "time by the clock"
        said.append(f"Time is a run's steps times its median step, in {clock}, without compilation and evaluation.")
    if len({row["tokenizer"] for row in rows}) > 1:
        per_token = listed(report["titles"][name] for name in report["per_token"])
        said.append(f"{per_token} is per token, so it is not compared between variants whose tokenizers differ.")
    return said + duplicates(report["same_as"])


def _corpus(report: Report) -> str:
    data = report["baseline"]["data"]
    files = (
        listed(data[name] for name in data if name.startswith("train_") and data[name])
        if data["corpus"] == "files"
        else ""
    )
    return f"{files or 'the corpus ' + data['corpus']} ({report['training_tokens']:,} target tokens)"


def _model(report: Report) -> str:
    model, data, parameters = (
        report["baseline"]["model"],
        report["baseline"]["data"],
        report["variants"][0]["parameters"],
    )
    layers = f"{model['encoder_layers']} encoder and " * _translates(report) + counted(
        model["decoder_layers"], "decoder layer"
    )
    start = report["baseline"]["train"]["init_from"]
    size = "" if report["sizes"] else f" ({parameters:,} parameters)"
    return (
        f"The baseline is a Transformer with {layers}, d_model {model['d_model']}, d_ff {model['d_ff']}, "
        f"{model['num_heads']} heads, {model['positions']} positions, {model['norm_placement']}-norm and dropout "
        f"{model['dropout']}{size}. It was {f'fine-tuned from {start}' if start else 'trained'} on {_corpus(report)}, "
        f"with a vocabulary of {model['vocab_size']:,} and sequences of up to {data['max_length']} tokens."
    )


def _recipe(report: Report) -> str:
    config = Config.from_dict(report["baseline"])
    train, left_out = config.train, idle_settings(config).keys() | report["tune"].keys()
    parts = {
        "train.learning_rate": f"a peak rate of {train.learning_rate or '(d_model × warm-up)^-0.5'}",
        "train.warmup_steps": counted(train.warmup_steps, "warm-up step"),
        "train.schedule": f"the {train.schedule} schedule",
        "train.weight_decay": f"weight decay {train.weight_decay:g}",
        "train.label_smoothing": f"label smoothing {train.label_smoothing:g}",
    }
    return (
        f"Training took {counted(train.steps, 'step')} of {config.batch_rows * config.data.max_length:,} tokens with "
        f"{listed([train.optimizer, *(words for name, words in parts.items() if name not in left_out)])}."
    )


def _tuning(report: Report) -> str:
    if not report["tune"]:
        return "Nothing was tuned: each variant kept the baseline's settings but for its own changes."
    searches = [
        f"{field} over {listed(map(formatting.value, values))}"
        if values
        else f"{field} on a grid of factor 2, widened until the best value lay inside (by at most {SEARCH_LIMIT} steps)"
        for field, values in report["tune"].items()
    ]
    trials = sum(run["role"] == "trial" and run["status"] != "pending" for run in report["runs"])
    return (
        f"For every variant, the baseline included, we tuned {', and then '.join(searches)}, by dev loss with one seed "
        f"that was not scored ({counted(trials, 'trial')} in all)."
    )


def _scoring(report: Report) -> str:
    train, decode, count = report["baseline"]["train"], report["baseline"]["decode"], report["sentences"]
    counts = sorted({row["seeds"] for row in report["variants"]})
    weights = (
        f"the mean of its last {train['average_last']} checkpoints"
        if train["average_last"]
        else "its checkpoint of lowest dev loss"
    )
    if not train["average_last"] and not any(run["dev_loss"] for run in report["variants"][0]["runs"]):
        weights = "its last checkpoint"
    how = f", with a beam of {decode['beam_size']} and a length penalty of {decode['length_penalty']:g}" * _translates(
        report
    )
    return (
        f"Each variant has {f'{counts[0]} to ' * (len(counts) > 1)}{counted(counts[-1], 'finished seed')}, each scored "
        f"with {weights} on the {report['split']} set{f' ({count:,} {_units(report)})' if count else ''}{how}."
    )


def methods(report: Report) -> str:
    said = [_model(report), _recipe(report), _tuning(report)]
    said += [_BUDGETS[report["match"]]] if report["match"] else ["Budgets were not matched."]
    if report["sizes"]:
        said.append(
            f"The study was repeated at {listed(formatting.value(one['size']) for one in report['sizes'])} times the "
            "baseline's parameters, by changing its width, with steps in proportion. Compute multipliers are read off "
            "a power law with a floor, fitted to the baseline's held-out loss against FLOPs."
        )
    said.append(_scoring(report))
    if tested := sum("p_holm" in row["metrics"].get(report["primary"], {}) for row in report["variants"]):
        said.append(
            f"Differences were tested by Welch's t-test between seeds, with the variance of a paired bootstrap over "
            f"{_units(report)} ({RESAMPLES:,} resamples){' and that of the tuning' * bool(report['tune'])} added. The "
            f"p-values of {report['titles'][report['primary']]} have Holm's correction for "
            f"{counted(tested, 'comparison')}."
        )
        said += (
            [f"Equivalence was tested within ±{report['margin']:g} by two one-sided tests."] if report["margin"] else []
        )
    return " ".join(said)


def baseline_settings(report: Report) -> str:
    changes = f", with {label(report['overrides'])}" * bool(report["overrides"])
    start = f"the preset {report['preset']}" if report["preset"] else "the default config"
    return f"The baseline is {start}{changes}. report.json has all its settings."


def with_text(report: Report) -> Report:
    for row in report["variants"][1:]:
        row["conclusion"] = verdict(report, row)
    warnings = warnings_of(report)
    return report | {"warnings": warnings, "notes": notes(report) + warnings, "methods": methods(report)}
