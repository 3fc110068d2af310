"""Whatever an attention keeps, decoding gives what the full forward pass would."""

import jax
import numpy as np
import pytest

from tests.helpers import random_bundle
from transformer_jax.api import Model
from transformer_jax.config import DecodeConfig, UserError
from transformer_jax.decoding.generation import encode_prompt
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator
from transformer_jax.model import Sequences

pytestmark = pytest.mark.usefixtures("plugged")


def log_probabilities(runtime):
    forward = jax.jit(lambda *rows: jax.nn.log_softmax(runtime.model.apply(runtime.weights().variables, *rows))[0])
    return lambda *sides: np.asarray(forward(*(Sequences.from_lists([ids], 64) for ids in sides)))[: len(sides[0])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "reads_again"), [("linear/dot_product", False), ("gated_deltanet/mamba2", False), ("averaging", True)]
)
def test_beam_search_scores_each_hypothesis_as_the_full_pass_does(attention, reads_again):
    runtime = Runtime(random_bundle(attention=attention))
    end, full = runtime.tokenizer.end_id, log_probabilities(runtime)
    sources = [[7, 30, 9, 41, end], [12, end], [50, 8, end]]  # Two rows, so the third sentence finds a used one.
    translator = Translator(runtime, DecodeConfig(3, length_penalty=0, extra_length=30), batch_size=2, n_best=3)
    for source, found in zip(sources, translator.search(sources), strict=True):
        assert len({tuple(ids) for ids, _ in found}) == 3
        for ids, score in found:
            expected = full([runtime.start_id, *ids], source)[range(len(ids) + 1), [*ids, end]].sum()
            assert score == pytest.approx(expected, rel=1e-4)
    assert runtime.reads_again is reads_again


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["linear", "drifting"])
def test_greedy_generation_follows_the_full_pass_even_if_the_cache_is_wrong(attention, caplog):
    runtime = Runtime(random_bundle(encoder_layers=0, decoder_layers=1, attention=attention, tie_embeddings=False))
    prompts, full = ["the", "the cat sat on"], log_probabilities(runtime)
    for prompt, found in zip(prompts, Model(runtime).generate(prompts, max_new_tokens=8, temperature=0), strict=True):
        ids = encode_prompt(runtime, prompt)
        for _ in range(8):
            scores = full(ids)[-1].copy()
            scores[list(runtime.tokenizer.banned_ids)] = -np.inf
            ids.append(int(scores.argmax()))
        assert prompt + found == runtime.tokenizer.decode(ids)
    assert ("cached decoding differs" in caplog.text) == runtime.reads_again == (attention == "drifting")


def test_a_head_that_an_attention_cannot_mask_is_refused():
    runtime = Runtime(random_bundle(attention="averaging/dot_product", num_heads="4/2"))
    assert runtime.without(["decoder.1.1", "cross.0.3"]).weights().ablation["decoder"].self_heads[1, 1] == 0
    for head, message in [("decoder.0.0", "cannot mask a head"), ("decoder.1.2", "has 2 heads")]:
        with pytest.raises(UserError, match=message):
            runtime.without([head])
