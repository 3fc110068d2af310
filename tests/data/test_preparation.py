import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import free_port, write_lines, write_pairs
from transformer_jax.config import DataConfig, UserError
from transformer_jax.data import downloads
from transformer_jax.data.corpus import find_corpus
from transformer_jax.data.demo import _NOUNS, _VERBS, _split_of, demo_pairs
from transformer_jax.data.preparation import ensure_tokenizer, ensure_tokens
from transformer_jax.data.summary import log_summary
from transformer_jax.data.token_cache import open_cache
from transformer_jax.data.tokenizer_training import train_tokenizer
from transformer_jax.files import to_path

SENTENCES = [sentence for pair in demo_pairs("dev")[:100] for sentence in pair]


@functools.cache
def lossless(kind):
    return train_tokenizer(SENTENCES, DataConfig(tokenizer=kind, vocab_size=400), lossless=True)


def prepared(config, folder):
    corpus, cache = find_corpus(config, str(folder)), to_path(folder / "cache")
    tokenizer = ensure_tokenizer(cache, config, corpus, corpus.fingerprints())
    return ensure_tokens(cache, config, corpus, corpus.fingerprints(), tokenizer)


def training_on(tiny, folder, pairs):
    source, target = write_pairs(folder, "train", pairs)
    return tiny.override({"data.train_source": source, "data.train_target": target})


@pytest.mark.parametrize("texts", [SENTENCES, [" ".join(SENTENCES)[:5000]] * 3], ids=["200 lines", "5 kB lines"])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_large_vocabulary_trains_on_little_or_long_text(texts, kind):
    tokenizer = train_tokenizer(texts, DataConfig(tokenizer=kind, vocab_size=32000), lossless=False)
    assert tokenizer.decode(tokenizer.encode([SENTENCES[1]])[0]) == SENTENCES[1]


def test_too_small_a_vocabulary_names_the_remedy():
    with pytest.raises(UserError, match="Raise it to at least"):
        train_tokenizer(SENTENCES, DataConfig(vocab_size=10), lossless=False)


@given(st.text() | st.text(" \n\t▁a<s>/\u0301😀"), st.sampled_from(["bpe", "unigram", "char"]))
def test_a_language_models_text_round_trips_exactly(text, kind):
    assert lossless(kind).decode(lossless(kind).encode([text])[0]) == text


def test_characters_are_one_token_each():
    assert len(lossless("char").encode(["the  cat\n"])[0]) == 9


def test_empty_and_overlong_pairs_are_dropped_whole_and_counted(tiny, tmp_path, caplog):
    good = demo_pairs("train")[:30] + demo_pairs("dev")[:2]
    config = training_on(tiny, tmp_path, [("", "x"), ("the cat", " "), ("cat " * 40, "Katze"), *good])
    splits = open_cache(prepared(config, tmp_path))
    log_summary(splits, 32)
    assert splits["train"].source.count == splits["train"].target.count == 32
    assert "kept 32 pairs; dropped 2 with an empty side and 1 longer than 32" in caplog.text
    assert "2 dev sentences also occur" in caplog.text and "misaligned" not in caplog.text


def test_shifted_lines_look_misaligned(tiny, tmp_path, caplog):
    sources, targets = zip(*demo_pairs("train")[:201], strict=True)
    log_summary(
        open_cache(prepared(training_on(tiny, tmp_path, list(zip(sources[1:], targets, strict=False))), tmp_path)), 32
    )
    assert "train look misaligned" in caplog.text


def test_the_cache_is_rebuilt_when_the_corpus_or_tokenizer_changes_or_it_is_cut(tiny, tmp_path):
    config = training_on(tiny, tmp_path, demo_pairs("train")[:30])
    first = prepared(config, tmp_path)
    tokens = np.array(open_cache(first)["train"].target.tokens)
    (first / "train_target.tokens").write_bytes(b"")
    assert prepared(config, tmp_path) == first
    np.testing.assert_array_equal(open_cache(first)["train"].target.tokens, tokens)
    assert prepared(config.override({"data.vocab_size": 200}), tmp_path) != first
    assert (
        open_cache(prepared(training_on(tiny, tmp_path, demo_pairs("train")[:31]), tmp_path))["train"].target.count
        == 31
    )


def test_the_demos_test_clauses_are_never_trained_on():
    cat, mat = (next(noun for noun in _NOUNS if noun.english == name) for name in ("cat", "mat"))
    assert _split_of(cat, _VERBS[0], mat) == _split_of(mat, _VERBS[0], cat) == "test"
    assert not set(demo_pairs("train")) & set(demo_pairs("test") + demo_pairs("dev"))


def test_a_corpus_is_downloaded_checked_and_then_used_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    digest = hashlib.sha256(write_lines(tmp_path / "input.txt", ["text"]).read_bytes()).hexdigest()

    def fetch(port, digest, folder):
        download = downloads.Download("shakespeare", f"http://127.0.0.1:{port}/", {"input.txt": digest})
        monkeypatch.setitem(downloads.DOWNLOADS, "shakespeare", download)
        return downloads.fetch("shakespeare", str(tmp_path / folder))

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert to_path(fetch(server.server_port, digest, "good")[0]).read_text() == "text\n"
        with pytest.raises(UserError, match="does not match its checksum"):
            fetch(server.server_port, "0" * 64, "bad")
        server.shutdown()
    assert not (tmp_path / "bad" / "input.txt").exists()
    assert fetch(free_port(), digest, "good") == [str(tmp_path / "good" / "input.txt")]
    with pytest.raises(UserError, match=r"Put input.txt from .* into .*offline"):
        fetch(free_port(), digest, "offline")
