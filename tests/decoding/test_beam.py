import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from tests import reference
from tests.helpers import random_parameters, small_model
from transformer_jax.config import Config, DataConfig, DecodeConfig
from transformer_jax.data.tokenizers import SentencePiece
from transformer_jax.decoding.beam import top_candidates
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator
from transformer_jax.storage.description import Bundle

START, END, WORDS = 0, 1, [2, 3, 4]
MODEL = small_model(vocab_size=5, decoder_layers=1, positions="relative", tie_embeddings=False)


def runtime(seed):
    tokenizer = SentencePiece({}, START, END, (START,))
    return Runtime(Bundle(Config(MODEL, DataConfig(max_length=8)), tokenizer, random_parameters(MODEL, seed)))


def next_scores(seed, source, words):
    return log_softmax(reference.logits(MODEL, random_parameters(MODEL, seed), [START, *words], source), axis=1)


@pytest.mark.parametrize("alpha", [0, 0.6, 2])
def test_a_wide_beam_is_exhaustive_search(alpha):
    source, options = [3, END], DecodeConfig(beam_size=64, length_penalty=alpha, extra_length=1)
    for seed in range(2):
        everything = {
            words: next_scores(seed, source, words)[range(length + 1), [*words, END]].sum()
            / ((6 + length) / 6) ** alpha
            for length in range(4)
            for words in itertools.product(WORDS, repeat=length)
        }
        best = sorted(everything, key=everything.get, reverse=True)
        for count in (1, 5):
            (found,) = Translator(runtime(seed), options, n_best=count).search([source])
            assert [tuple(ids) for ids, _ in found] == best[:count]
            np.testing.assert_allclose([score for _, score in found], [everything[b] for b in best[:count]], atol=1e-4)


def test_a_beam_of_one_is_greedy_through_both_stages_of_a_batch():
    sources = [[*np.random.default_rng(n).choice(WORDS, n + 1).tolist(), END] for n in range(8)]
    lengths = []
    for seed in range(3):
        found = Translator(runtime(seed), DecodeConfig(beam_size=1, extra_length=16), batch_size=8).search(sources)
        for source, ((ids, _),) in zip(sources, found, strict=True):
            greedy = (next_scores(seed, source, ids)[:, 1:].argmax(1) + 1).tolist()
            assert greedy[:-1] == ids and (greedy[-1] == END or len(ids) == len(source) + 16)
            lengths.append(len(ids))
    assert min(lengths) < 20 < max(lengths)  # The first stage has room for 20.


@pytest.mark.parametrize("vocab", [3, 1000, 1009])
def test_the_top_candidates_are_those_of_a_full_sort(vocab):
    rng = np.random.default_rng(0)
    logits, offsets = np.float32(rng.normal(size=(2, 4, vocab))), np.float32(rng.normal(size=(2, 4)))
    _, beams, tokens = jax.jit(top_candidates, static_argnums=2)(jnp.array(logits), offsets, 8)
    np.testing.assert_array_equal(
        beams * vocab + tokens, np.argsort(-(logits + offsets[..., None]).reshape(2, -1))[:, :8]
    )
