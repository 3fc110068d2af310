import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import piped, write_lines
from transformer_jax.config import DataConfig, UserError
from transformer_jax.data.readers.formats import check_options
from transformer_jax.data.readers.reader import Reader

PAIRS = [('"Stop", he said; twice', "„Halt“, sagte er"), ("a café", 'ein "Café'), ("big shoes", "große Schuhe")]
ENGLISH = "".join(f"{source}\n" for source, _ in PAIRS)
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)

FORMS = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "trailing blank lines": lambda text: (text + "\n \n\n").encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_json(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


TABLES = [
    ("a.tsv", TSV),
    ("a.tsv", "Source\tTARGET\n" + TSV),
    ("a.tsv", "My corpus\n\n\t\nen\tde\n" + TSV),
    ("a.tsv", "target\tid\tsource\n" + "".join(f"{t}\t7\t{s}\n" for s, t in PAIRS)),
    ("a.csv", as_csv(PAIRS)),
    ("a.CSV", as_csv([("English", "German"), *PAIRS], delimiter=";")),
    ("a.csv", as_csv([("My corpus", ""), ("", ""), ("source", "target"), *PAIRS])),
    ("a.tsv", TSV.replace("\n", "\t\t\n", 2)),
    ("a.tsv", "My corpus\t\n\t\n" + TSV),
    ("a.tsv", as_csv(PAIRS, delimiter="\t")),
    ("a.tsv", as_csv([("en", "de"), *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL)),
    ("a.csv", "sep=|\n" + as_csv(PAIRS, delimiter="|")),
    ("a.json", json.dumps([{"target": t, "source": s} for s, t in PAIRS], indent=2)),
    ("a.jsonl", as_json({"Target": t, "Source": s} for s, t in PAIRS)),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_every_format_reads_like_a_clean_file(form, tmp_path):
    folder = tmp_path / "my däta, v2"
    folder.mkdir()
    (folder / "a.en").write_bytes(FORMS[form](ENGLISH))
    german = write_lines(folder / "a.de", [target for _, target in PAIRS])
    assert list(Reader().pairs(str(folder / "a.en"), str(german))) == PAIRS
    for name, text in TABLES:
        (folder / name).write_bytes(FORMS[form](text))
        assert list(Reader().pairs(str(folder / name), "")) == PAIRS, text


def test_records_by_language_need_their_direction_named(tmp_path):
    records = [{"translation": {"de": target, "en": source}} for source, target in PAIRS]
    (tmp_path / "a.jsonl").write_text(as_json(records), encoding="utf-8")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for name in map(str, tmp_path.iterdir()):
        assert list(Reader(DataConfig(source_column="en", target_column="de")).pairs(name, "")) == PAIRS
        with pytest.raises(UserError, match=r"de, en[^$]*source_column"):
            list(Reader().pairs(name, ""))


def test_an_encoding_that_cannot_apply_is_named(caplog):
    check_options(DataConfig(encoding="cp1252"), ["a.parquet"], ["a.parquet"], [])
    assert "has no effect on Parquet" in caplog.text


def test_a_glob_a_list_and_standard_input(tmp_path, monkeypatch):
    for name in "ba":
        write_lines(tmp_path / f"{name}.txt", [name])
    assert list(Reader().lines(f"{tmp_path}/*.txt", "source")) == ["a", "b"]
    assert list(Reader().lines(f"{tmp_path}/b.txt,{tmp_path}/a.txt", "source")) == ["b", "a"]
    monkeypatch.setattr(sys, "stdin", piped(gzip.compress(b"x\n\ny\n")))
    assert list(Reader().lines("-", "source")) == ["x", "", "y"]


@pytest.mark.parametrize("stray", ["\r", "\u2028", "\x85", "\x0c"])
def test_a_stray_separator_inside_a_line_keeps_the_pairs_aligned(stray, tmp_path):
    (tmp_path / "a").write_bytes(f"one{stray}more\ntwo\n".encode())
    assert list(Reader().pairs(str(tmp_path / "a"), str(write_lines(tmp_path / "b", ["eins", "zwei"]))))[1] == (
        "two",
        "zwei",
    )


def test_files_of_unequal_length_are_named_with_their_counts(tmp_path):
    with pytest.raises(UserError, match=r"a\.en has 3 lines, but .*a\.de has 2"):
        list(Reader().pairs(str(write_lines(tmp_path / "a.en", "xyz")), str(write_lines(tmp_path / "a.de", "xy"))))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé\nok\n".encode("cp1252"), r"a.txt, line 2,[^$]*--encoding"),
        ("a.txt", b"ok\n\x00\x01\x02", r"a.txt, line 2,.*binary"),
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", "ok\né".encode()[:-1], r"line 2,[^$]*cut off"),
        ("a.gz", gzip.compress(ENGLISH.encode(), mtime=0)[:-9], "a.gz is cut off"),
        ("a.tsv", (TSV + "x\ty\tz\n").encode(), "a.tsv, line 4, has 3 columns"),
        ("a.csv", b'a,b\nc,d\n"e,f\n', "a.csv, line 3, has a quoted cell that is not valid CSV"),
        ("a.jsonl", b'{"source": "a"}\n{"sour', "a.jsonl, line 2, is not valid JSON"),
        ("a.jsonl", b'{"source": "a"}\n{"source": 3}', "a.jsonl, line 2, has no text"),
        ("a.json", b'[\n{"source": "a"},\n]', "a.json, line 3, is not valid JSON"),
        ("a.json", b'[{"source": "a"}, 3]', "a.json, record 2, is not an object"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(Reader().lines(str(tmp_path / name), "source"))


def test_a_folder_a_missing_file_and_an_endless_line_are_refused(tmp_path):
    (tmp_path / "long").write_bytes(b"a" * (text.MAX_LINE_CHARACTERS + 1))
    for name, message in [("", "is a folder"), ("none", "There is no file"), ("long", "line 1, is longer than")]:
        with pytest.raises(UserError, match=message):
            list(Reader().lines(str(tmp_path / name), "source"))


def test_another_encoding_is_read_when_named(tmp_path):
    (tmp_path / "a").write_bytes("café\n".encode("cp1252"))
    assert list(Reader(DataConfig(encoding="cp1252")).lines(str(tmp_path / "a"), "source")) == ["café"]


SENTENCES = st.text("ab é😀\",;'\\\u2028", min_size=1).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1), st.sampled_from(list(FORMS)), st.integers(4, 40))
def test_any_pairs_come_back_however_the_blocks_fall(tmp_path_factory, pairs, form, block):
    folder, header = tmp_path_factory.mktemp("pairs"), [("source", "target")]
    texts = {"a.csv": as_csv(header + pairs), "a.jsonl": as_json({"source": s, "target": t + "!"} for s, t in pairs)}
    pairs = {"a.jsonl": [(s, t + "!") for s, t in pairs], "a.csv": pairs}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformer_jax.data.readers.text._BLOCK", block if form != "CRLF" else block + 1000)
        for name, text in texts.items():
            (folder / name).write_bytes(FORMS[form](text))
            assert list(Reader().pairs(str(folder / name), str(folder / name))) == pairs[name]
