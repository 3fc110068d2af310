"""Records with a question and its answer, of which a language model learns only the answer."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformer_jax.config import Config, DataConfig
from transformer_jax.config.fields import require
from transformer_jax.data import chat
from transformer_jax.data.readers.formats import kind_of, open_records
from transformer_jax.data.tokenizers.tokenizer import Ids, Tokenizer, started

logger = logging.getLogger(__name__)

NOT_LEARNT = -1  # The label of a token that belongs to no answer.
# The fields that a record of each form must have, and those that it may have.
_FORMS = {("messages",): (), ("prompt", "completion"): (), ("instruction", "output"): ("input",)}
_REMEDY = "Give each record a prompt and a completion; an instruction, an input and an output; or messages."


class Exchange(NamedTuple):
    """`place` is its file and line. `form` is `prompt`, `instruction` or `messages`."""

    place: str
    form: str
    messages: chat.Messages

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.messages]


def _form(record: Mapping[str, Any]) -> tuple[str, ...] | None:
    return next((keys for keys in _FORMS if record.keys() >= set(keys)), None)


def has_answers(name: str, options: DataConfig) -> bool:
    """By its first record. A column that the user names is plain text."""
    is_table = kind_of(name, options, {"text": ""}) in ("json", "parquet", "csv", "tsv")
    if options.target_column or options.text_version == 1 or not is_table:
        return False
    records = open_records(name, options)
    number, first = next(records.numbered, (0, {}))
    if not (form := _form(first)) and "text" not in first:
        halves = first.keys() & {"instruction", "completion", "conversations"}
        halves |= first.keys() & {"response", "answer", "output", "chosen"} if "prompt" in first else set()
        cause = f"{name}, {records.unit} {number}, has {', '.join(first)}, which is not a whole question and answer."
        require(not halves, cause, f"{_REMEDY} To learn one field as plain text, name it with --data.target_column.")
    return bool(form)


def _exchange(place: str, keys: tuple[str, ...], record: Mapping[str, Any]) -> Exchange:
    for key in keys:
        require(record.get(key) is not None, f"{place} has no {key}.", _REMEDY)
    if isinstance(record[keys[0]], list) and keys[0] != "instruction":
        messages = [one for key in keys for one in chat.checked(record[key], f"{place} has a {key} that")]
        cause = f"{place} has no message of the assistant after another, so there is nothing to learn."
        require(any(one["role"] == "assistant" for one in messages[1:]), cause, "Add the answer, or remove the record.")
        return Exchange(place, "messages", messages)
    require(keys != ("messages",), f"{place} has messages that are not a list.", "Give a list of roles and contents.")
    given = [key for key in (keys[0], *_FORMS[keys], keys[1]) if record.get(key) is not None]
    for key in given:
        require(isinstance(record[key], str), f"{place} has a {key} that is not text.", "Put it in quotes.")
    *question, answer = (record[key] for key in given)
    require(answer.strip(), f"{place} has an empty {keys[1]}.", "Add the answer, or remove the record.")
    turns = {"user": "\n\n".join(filter(None, question)), "assistant": answer}
    return Exchange(place, keys[0], [{"role": role, "content": text} for role, text in turns.items()])


def exchanges(name: str, options: DataConfig, told: set[tuple[str, ...]]) -> Iterator[Exchange]:
    """`told` remembers what has been said of the file, which may be read several times."""
    records, keys = open_records(name, options), None
    for number, record in records.numbered:
        keys = keys or _form(record) or ("messages",)
        used = (*keys, *_FORMS[keys])
        if (name, "answers") not in told:
            logger.info(f"{name}: read as {', '.join(used)}. Only the answers count in the loss.")
        for key in [key for key in record if key not in used and (name, "unused", key) not in told]:
            logger.warning(f"{name}, {records.unit} {number}: the field {key!r} is not used.")
        told.update([(name, "answers"), *((name, "unused", key) for key in record if key not in used)])
        yield _exchange(f"{name}, {records.unit} {number},", keys, record)


def _stages(exchange: Exchange, tokenizer: Tokenizer) -> list[str]:
    """The text so far, before and after each answer."""
    place, _, messages = exchange
    answers = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
    stages = [chat.render(tokenizer, messages[: n + done], not done, place) for n in answers for done in (0, 1)]
    require(
        all(map(str.startswith, stages[1:], stages)),
        f"{place} has a turn that the chat template rewrites once another follows, so its answer cannot be marked.",
        "Give each answer a record of its own, or write the turns as a plain prompt and completion.",
    )
    return stages


def encode(exchange: Exchange, tokenizer: Tokenizer, config: Config) -> tuple[Ids, Ids]:
    """The inputs and the labels. A question is cut into tokens as it would be to generate its answer."""
    if is_chat := exchange.form == "messages" or (exchange.form == "instruction" and chat.template_of(tokenizer)):
        stages = _stages(exchange, tokenizer)
    else:
        question = exchange.texts[0] + "\n\n" * (exchange.form == "instruction")
        stages = [question, question + exchange.texts[1]]
    ids, labels, before, known = Ids(), Ids(), "", Ids()
    for number, (text, whole) in enumerate(zip(stages, tokenizer.encode(stages), strict=True)):
        new = whole[len(known) :] if whole[: len(known)] == known else tokenizer.encode([text[len(before) :]])[0]
        before, known = text, whole
        if number % 2 == 0:
            new = new if is_chat and (new or ids) else started(new, config, tokenizer)
            ids, labels = ids + new, labels + [NOT_LEARNT] * len(new)
            continue
        # What a template puts after the end of the turn is never generated.
        ends = [place + 1 for place, token in enumerate(new) if token in tokenizer.end_ids]
        length = ends[-1] if ends else len(new)
        new = new[:length] + [tokenizer.end_id] * (not ends) if text is stages[-1] else new
        length = len(new) if text is stages[-1] else length
        ids, labels = ids + new, labels + new[:length] + [NOT_LEARNT] * (len(new) - length)
    require(
        len(ids) - 1 <= config.data.max_length,
        f"{exchange.place} has {len(ids) - 1:,} tokens, and the context holds {config.data.max_length:,}.",
        "Raise --data.max_length, or shorten or remove the record.",
    )
    return ids[:-1], labels[1:]
