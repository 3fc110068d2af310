"""From a config to the files of its train, dev and test splits."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformer_jax.config import Config, DataConfig
from transformer_jax.config.fields import require
from transformer_jax.config.run import FILE_FIELDS
from transformer_jax.data import earlier_formats
from transformer_jax.data.answer_files import exchanges, has_answers
from transformer_jax.data.answers import Exchange
from transformer_jax.data.demo import demo_pairs
from transformer_jax.data.downloads import fetch
from transformer_jax.data.halves import half_of, half_of_file
from transformer_jax.data.readers.formats import check_options, columns_for, kind_of
from transformer_jax.data.readers.reader import Reader, expand_parts, labels_of
from transformer_jax.data.readers.text import is_stream, read_bytes, read_text
from transformer_jax.data.token_files import TokenFile, is_token_file
from transformer_jax.data.tokenizers.tokenizer import Ids, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import sha256, to_path, whole_file, write_whole

SPLITS = ("train", "dev", "test")
# What a language model learns from: a document in consecutive parts, a question with its answer, or a file of ids.
Example = Iterable[str] | Exchange | TokenFile


def holds_answers(name: str, options: DataConfig) -> bool:
    if is_token_file(name):
        return False
    return (earlier_formats.has_answers if earlier_formats.apply_to(options) else has_answers)(name, options)


def examples(reader: Reader, names: list[str]) -> Iterator[Example]:
    options, is_earlier = reader.options, earlier_formats.apply_to(reader.options)
    for name in names:
        if is_token_file(name):
            yield earlier_formats.EarlierTokenFile(name) if is_earlier else TokenFile(name)
        elif holds_answers(name, options):
            yield from earlier_formats.exchanges(name, options) if is_earlier else exchanges(name, options, reader.told)
        else:
            yield from reader.documents([name], options.documents)


def texts_of(given: Iterable[Example]) -> Iterator[str]:
    """What is text in these examples."""
    for example in given:
        if not isinstance(example, TokenFile):
            yield from example.texts if isinstance(example, Exchange) else example


def with_tails(document: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each part of a document after the last characters of the part before it, for `encode_parts`."""
    tail = ""
    for part in document:
        yield tail, part
        tail = part[-2:]


def encode_parts(parts: list[tuple[str, str]], tokenizer: Tokenizer, options: DataConfig) -> list[Ids]:
    """The ids of parts of documents, which are those that the whole documents would have."""
    if earlier_formats.apply_to(options):
        return earlier_formats.encode_parts(parts, tokenizer)
    return [ids for _, ids in tokenizer.encode_continued(parts)]


class Split(NamedTuple):
    """Files by side. A translation split has `source`, and `target` unless it is a table; a text split has `text`."""

    source: list[str]
    target: list[str]
    text: list[str]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """In a mixture, `parts` has the text files of each split by the label of their part."""

    splits: dict[str, Split]
    reader: Reader
    parts: dict[str, dict[str, list[str]]] = dataclasses.field(default_factory=dict)
    dev_half: int | None = None  # If it is given, the dev set is only its first (0) or its second (1) half.

    def pairs(self, split: str) -> Iterator[tuple[str, str]]:
        pairs = self.reader.pairs(self.splits[split].source, self.splits[split].target)
        return pairs if split != "dev" or self.dev_half is None else iter(half_of(list(pairs), self.dev_half))

    def examples(self, split: str, files: list[str] | None = None) -> Iterator[Example]:
        """Of a split, or of some of its files."""
        names = self.splits[split].text
        for name in names if files is None else files:
            found = examples(self.reader, [name])
            if split == "dev" and self.dev_half is not None:
                yield from half_of_file(found, self.dev_half, names.index(name))
            else:
                yield from found

    def documents(self, split: str) -> Iterator[Iterable[str]]:
        return (texts_of([one]) for one in self.examples(split))

    def files_by_part(self, split: str) -> dict[str, list[str]]:
        """The text files of a split, by the name of each part in a cache, such as `train` or `train.news`."""
        parts = self.parts.get(split, {"": self.splits[split].text})
        return {f"{split}.{label}" if label else split: files for label, files in parts.items()}

    def files_with_answers(self, names: list[str]) -> list[str]:
        return [name for name in names if holds_answers(name, self.reader.options)]

    def fingerprints(self, splits: tuple[str, ...] = ()) -> dict[str, str]:
        """A hash of the content behind each file field. Paths play no part, so a corpus may move.

        By default, of the splits that a run depends on. The test set is one if its examples are left out of training.
        """
        splits = splits or (("train", "dev") if self.reader.options.keep_overlap else SPLITS)
        return {
            f"data.{split}_{side}": hashlib.sha256("".join(sha256(to_path(n)) for n in names).encode()).hexdigest()
            for split in splits
            if split in self.splits
            for side, names in self.splits[split]._asdict().items()
            if names
        }


def _named(corpus: str, directory: str, scratch: str) -> dict[str, list[str]]:
    sides = [f"{split}_{side}" for split in SPLITS for side in ("source", "target")]
    if corpus == "demo":
        texts = {
            f"{split}_{side}": "".join(f"{line}\n" for line in lines)
            for split in SPLITS
            for side, lines in zip(("source", "target"), zip(*demo_pairs(split), strict=True), strict=True)
        }
    elif corpus == "shakespeare":
        text = "".join(read_text(fetch(corpus, directory)[0]))
        cut = len(text) * 9 // 10  # By convention, the last tenth is the dev set.
        texts = {"train_text": text[:cut], "dev_text": text[cut:]}
    elif corpus == "sotu":
        names = fetch(corpus, directory)
        return {f"{split}_text": [name for name in names if to_path(name).parent.name == split] for split in SPLITS}
    else:
        return {field: [name] for field, name in zip(sides, fetch(corpus, directory), strict=True)}
    for field, text in texts.items():
        write_whole(f"{scratch}/{field}", text)
    return {field: [f"{scratch}/{field}"] for field in texts}


def _rereadable(name: str, copy: str) -> str:
    """A pipe can be read once, and training reads its corpus several times."""
    if not is_stream(name):
        return name
    with whole_file(copy) as stream:
        stream.writelines(read_bytes(name))
    return copy


def _parts(
    data: DataConfig, listed: dict[str, list[tuple[str, list[str]]]], files: dict[str, list[str]]
) -> dict[str, dict[str, list[str]]]:
    if not data.weights:
        return {}
    specs = [spec for spec, _ in listed.get("train_text", [])]
    require(
        len(specs) == len(data.shares),
        f"data.weights has {len(data.shares)} numbers, and data.train_text {len(specs)} parts: {', '.join(specs)}",
        "Give one for each comma-separated file, glob or folder. In --vary, join those of one mixture as in 3:1,1:1.",
    )
    parts = {}
    for split in [split for split in ("train", "dev") if len(listed.get(f"{split}_text", [])) > 1]:
        own, names = listed[f"{split}_text"], iter(files[f"{split}_text"])
        labels = labels_of([spec for spec, _ in own])
        parts[split] = {label: [next(names) for _ in part[1]] for label, part in zip(labels, own, strict=True)}
    return parts


def find_corpus(config: Config, scratch: str) -> Corpus:
    """Finds, downloads or generates the files. Any that it makes go in the folder `scratch`."""
    data = config.data
    listed = {
        f: expand_parts(spec, f.endswith("_text"), data.text_version) for f in FILE_FIELDS if (spec := getattr(data, f))
    }
    named = {field: [name for _, names in parts for name in names] for field, parts in listed.items()}
    files = {
        field: [_rereadable(name, f"{scratch}/{field}.{number}") for number, name in enumerate(names)]
        for field, names in named.items()
    }
    if data.corpus != "files":
        replaced = {field.partition("_")[0] for field in files}
        own = _named(data.corpus, data.dir, scratch)
        files |= {field: names for field, names in own.items() if field.partition("_")[0] not in replaced}

    translates = config.model.has_encoder
    wanted = "--data.train_source and --data.train_target" if translates else "--data.train_text"
    for field in files:
        if field.endswith("_text") == translates:
            given = f"data.{field}" if field in named else f"data.corpus={data.corpus}"
            raise UserError(
                f"{given} does not suit a model with model.encoder_layers={config.model.encoder_layers}.",
                f"Use {wanted}, or another preset: a language model has no encoder layers, and a translator has some.",
            )
    splits = {split: Split(*(files.get(f"{split}_{side}", []) for side in Split._fields)) for split in SPLITS}
    if not any(splits["train"]):
        raise UserError("There is nothing to train on.", f"Give {wanted}, or try --preset=demo.")
    sources = [name for split in splits.values() for name in split.source]
    targets = [name for split in splits.values() for name in split.target or split.source]
    texts = [name for split in splits.values() for name in split.text if not is_token_file(name)]
    check_options(data, sources, targets, texts)
    columns = columns_for(data, "source", "target")
    for name, split in splits.items():
        if split.target and not split.source:
            raise UserError(f"data.{name}_target has no source side.", f"Give --data.{name}_source too.")
        if not split.target and any(kind_of(file, data, columns) == "text" for file in split.source):
            raise UserError(
                f"data.{name}_source has no target side.",
                f"Give --data.{name}_target too, or a table. If tabs part the two sides, name them with "
                "--data.source_column=1 and --data.target_column=2.",
            )
    present = {name: split for name, split in splits.items() if any(split)}
    return Corpus(present, Reader(data), _parts(data, listed, files), 0 if data.halve_dev else None)
