import json

import jax
import numpy as np
import pytest

import transformer_jax
from tests.helpers import FAMILIES, LANGUAGE_MODEL, TRANSLATOR, random_bundle
from transformer_jax.api import Model
from transformer_jax.config import ParallelConfig
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.loading.models import load_bundle

TEXTS = ["the cat saw the dog", "two birds"]


def with_rounded_floats(bundle):
    def one(path, x):
        if path[-1].key not in ("kernel", "tokens", "logits"):
            return x
        axis, most = (-2, 127) if path[-1].key == "kernel" else (-1, 32767)
        step = np.abs(x).max(axis, keepdims=True) / most
        return np.round(x / step) * step

    return Model(Runtime(bundle._replace(parameters=jax.tree.map_with_path(one, bundle.parameters))))


def test_a_language_model_is_the_one_with_rounded_floats_alone_and_in_a_batch():
    bundle = random_bundle(**FAMILIES["llama"] | {"tie_embeddings": False})
    small, expected = Model(Runtime(bundle, int8=True)), with_rounded_floats(bundle)
    np.testing.assert_allclose(small.score(TEXTS), expected.score(TEXTS), atol=1e-4)
    assert not np.allclose(small.score(TEXTS), Model(Runtime(bundle)).score(TEXTS), atol=1e-3, rtol=0)
    together = expected.generate(TEXTS, max_new_tokens=20)
    assert small.generate(TEXTS, max_new_tokens=20) == together
    assert small.generate(TEXTS[0], max_new_tokens=20) == together[0]


@pytest.mark.parametrize("beam_size", [1, 2])
def test_a_translator_is_the_one_with_rounded_floats(beam_size):
    models = transformer_jax.load(TRANSLATOR, int8=True), with_rounded_floats(load_bundle(TRANSLATOR))
    (found,), (expected,) = (model.translate(TEXTS[0], beam_size=beam_size, n_best=1) for model in models)
    assert found.text == expected.text and found.score == pytest.approx(expected.score, abs=1e-5)


def test_the_flag_and_a_mesh_round_alike(cli, tmp_path):
    (path := tmp_path / "text").write_text(TEXTS[0])
    flags = ["evaluate", f"--model={LANGUAGE_MODEL}", f"--text={path}", "--json"]
    plain, small = (json.loads(cli(*flags, *more).out)["perplexity"] for more in ([], ["--int8"]))
    sharded = transformer_jax.load(LANGUAGE_MODEL, parallel=ParallelConfig(strategy="mesh", tensor=2), int8=True)
    assert sharded.evaluate(text=path)["perplexity"] == pytest.approx(small, rel=1e-5) != plain
    assert sharded.generate("the", max_new_tokens=9) == cli(
        "generate", f"--model={LANGUAGE_MODEL}", "--prompt=the", "--max_new_tokens=9", "--int8"
    ).out.removesuffix("\n")
