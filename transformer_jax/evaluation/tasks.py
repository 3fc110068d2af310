"""A language model's accuracy on benchmark tasks."""

import itertools
import logging
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from transformer_jax.config import Config
from transformer_jax.config.fields import require
from transformer_jax.data.task_files import Question
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.evaluation.continuations import encode_requests, score_continuations
from transformer_jax.evaluation.likelihood import perplexity

logger = logging.getLogger(__name__)

Record = dict[str, Any]
Task = Mapping[str, Sequence[Question]]  # By file.


def _with_shots(question: Question, pool: Sequence[Question], shots: int, seed: int) -> Question:
    """Solved examples come first. They are the same for all, except that no question is shown its own answer."""
    drawn = [pool[n] for n in random.Random(seed).sample(range(len(pool)), min(shots + 1, len(pool)))]
    others = [one for one in drawn if one[3:5] != question[3:5]][:shots]
    cause = f"{pool[0].file} has too few examples for {shots} shots."
    require(len(others) == shots, cause, "Lower --shots, or name a larger file with --shots_from.")
    solved = "".join(f"{one.context}{one.endings[one.gold]}\n\n" for one in others)
    return question._replace(context=solved + question.context)


def asked(task: Task, limit: int = 0, shots: int = 0, seed: int = 0, pool: Sequence[Question] = ()) -> list[Question]:
    """The first `limit` questions of each file, as they are put. Shots come from `pool`, or from their own file."""
    require(min(limit, shots) >= 0, "--limit and --shots cannot be negative.", "Give 0 or more.")
    chosen = [(question, pool or own) for own in task.values() for question in own[: limit or None]]
    return [_with_shots(question, among, shots, seed) if shots else question for question, among in chosen]


def require_fit(questions: Sequence[Question], tokenizer: Tokenizer, config: Config) -> None:
    require(not config.model.has_encoder, "Tasks are for language models.", "Leave them out for a translation model.")
    endings = [(question, ending) for question in questions for ending in question.endings]
    for (question, _), ids in zip(endings, tokenizer.encode([ending for _, ending in endings]), strict=True):
        require(
            0 < len(ids) <= config.data.max_length,
            f"{question.place} has an answer of {len(ids):,} tokens, and the context holds {config.data.max_length:,}.",
            "Remove the example, or use a model with a longer data.max_length.",
        )


def answer(runtime: Runtime, questions: Sequence[Question]) -> list[Record]:
    """A record for each question. Of equal scores, the first choice wins, as in lm-evaluation-harness."""
    require_fit(questions, runtime.tokenizer, runtime.config)
    owners, context = [question for question in questions for _ in question.endings], runtime.config.data.max_length
    requests = encode_requests(runtime, [(one.context, ending) for one in questions for ending in one.endings])
    for question, request in zip(owners, requests, strict=True):
        cause = f"{question.place} has an answer that adds {len(request.continuation)} tokens to its question."
        require(0 < len(request.continuation) <= context, cause, "Remove the example, or use another model.")
    if cut := [
        *dict.fromkeys(one.place for one, (a, b) in zip(owners, requests, strict=True) if len(a + b) > context + 1)
    ]:
        logger.warning(
            f"{len(cut):,} of {len(questions):,} examples exceed the context of {context:,} tokens, and lose their "
            f"beginning. The first is {cut[0].rstrip(',')}."
        )
    found, records = iter(score_continuations(runtime, requests)), []
    for question in questions:
        scores, greedy = zip(*itertools.islice(found, len(question.endings)), strict=True)
        require(
            not any(map(math.isnan, scores)), f"The model's score of {question.place} is NaN.", "Use other weights."
        )
        record: Record = {"file": question.file, "line": question.line, "log_probabilities": list(scores)}
        if question.kind == "last word":
            record["correct"] = greedy[0]
        else:
            choice = int(np.argmax(scores))
            record |= {"gold": question.gold, "choice": choice, "correct": choice == question.gold}
        if question.lengths:
            choice = int(np.argmax(np.divide(scores, question.lengths)))
            record |= {"choice_normalised": choice, "correct_normalised": choice == question.gold}
        records.append(record)
    return records


def accuracy(records: Sequence[Record]) -> Record:
    """With Wilson's 95% interval. For last words, `perplexity` is that of a whole word."""
    from scipy import stats

    right = sum(record["correct"] for record in records)
    interval = stats.binomtest(right, len(records)).proportion_ci(method="wilson")
    found = {"accuracy": right / len(records), "low": float(interval.low), "high": float(interval.high)}
    if all("correct_normalised" in record for record in records):
        found["accuracy_normalised"] = sum(record["correct_normalised"] for record in records) / len(records)
    if not any("choice" in record for record in records):
        found["perplexity"] = perplexity(-math.fsum(one["log_probabilities"][0] for one in records) / len(records))
    return found | {"examples": len(records)}


def summary(records: Sequence[Record]) -> Record:
    """Over all examples, and under `files` for each file if there are several."""
    files = {name: accuracy(list(own)) for name, own in itertools.groupby(records, lambda record: record["file"])}
    return accuracy(records) | ({"files": files} if len(files) > 1 else {})
