"""`python -m transformer_jax COMMAND`."""

from transformer_jax.cli.main import run

run()
