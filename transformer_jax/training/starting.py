"""The model that a run starts from."""

from transformer_jax.config import Config
from transformer_jax.config.resolving import Start, resolve
from transformer_jax.storage.description import Bundle
from transformer_jax.storage.loading import is_pretrained, load_bundle


def load_start(config: Config) -> tuple[Start, Bundle] | tuple[None, None]:
    """The model that `train.init_from` names: as `resolve` takes it, and whole."""
    if not config.train.init_from:
        return None, None
    bundle = load_bundle(config.train.init_from)
    return Start(bundle.config, is_pretrained(config.train.init_from)), bundle


def as_it_will_run(config: Config) -> Config:
    """The resolved config, as far as it can be known before a tokenizer is trained."""
    return resolve(config, start=load_start(config)[0]).config
