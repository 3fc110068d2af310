import signal
import threading

import numpy as np
import pytest

from transformer_jax.config import UserError
from transformer_jax.data.demo import SHOWCASE, demo_pairs
from transformer_jax.decoding import pool, translation

SOURCES = [source for source, _ in demo_pairs("test")[:24]]


def test_an_empty_line_stays_in_its_place(translator):
    assert translator.translate([SHOWCASE[0][0], " ", SHOWCASE[1][0]]) == [SHOWCASE[0][1], "", SHOWCASE[1][1]]


def test_neither_neighbours_nor_the_batch_size_change_a_translation(translator):
    alone = [translator.translate(source) for source in SOURCES]
    assert translator.translate(SOURCES, batch_size=2) == alone
    assert translator.translate([SOURCES[0], "the cat " * 30], batch_size=2)[0] == alone[0]


def test_the_scores_of_the_n_best_are_the_models_own(translator):
    found = translator.translate(SOURCES[0], n_best=3, length_penalty=0)
    texts, scores = zip(*found, strict=True)
    assert len(set(texts)) == 3 and list(scores) == sorted(scores, reverse=True)
    np.testing.assert_allclose(translator.score(texts, SOURCES[:1] * 3)[0], scores[0], atol=1e-4)


def test_a_line_that_is_too_long_is_named(translator):
    with pytest.raises(UserError, match="line 2 has 2,001 tokens"):
        translator.translate(["the cat", "cat " * 2000, "the mat"])


def test_a_translation_cut_at_its_limit_is_named(cli, translator, caplog):
    options = translator.config.override({"decode.extra_length": 0, "decode.beam_size": 1}).decode
    broken = translator._runtime.without(layers=["decoder.0"])
    translation.Translator(broken, options)(["", "the cat"])
    assert "Line 2: the translation ends at its limit" in caplog.text


def test_a_hundred_lengths_and_any_masks_take_a_handful_of_compilations(translator):
    sentences, before = ["cat " * n for n in range(1, 101)], pool.proceed._cache_size()
    options = translator.config.override({"decode.beam_size": 1}).decode
    plain = translation.Translator(translator._runtime, options)(sentences)
    after = pool.proceed._cache_size()
    assert after - before <= 6
    masked = translation.Translator(translator._runtime.without(["cross.0.0", "cross.0.1"]), options)
    assert masked(sentences) != plain and pool.proceed._cache_size() <= after + 2


def test_ctrl_c_stops_every_device_long_before_the_last_sentence(translator, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    workers, proceed = [], pool.proceed

    def interrupted(*arguments):
        workers.append(threading.current_thread())
        if len(workers) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return proceed(*arguments)

    monkeypatch.setattr(pool, "proceed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        translator.translate(SOURCES * 50, batch_size=2)
    assert threading.main_thread() not in workers
    for worker in set(workers):
        worker.join()
    assert len(workers) < 300  # All the sentences would take 600 calls or more.


def test_each_kind_of_model_refuses_the_others_job(translator, language_model):
    with pytest.raises(UserError, match="Use `translate`"):
        translator.generate("the")
    with pytest.raises(UserError, match="Use `generate`"):
        language_model.translate("the")
