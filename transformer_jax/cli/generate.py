"""Continue a prompt with a language model.

Example:
  transformer-jax generate --model=openai-community/gpt2 --prompt="The Transformer is" --top_p=0.9
"""

import sys

from transformer_jax.cli import common
from transformer_jax.cli.flags import READING, Flags
from transformer_jax.config.fields import require
from transformer_jax.files import strict_json


def define(flags: Flags) -> None:
    flags.add_model()
    flags.add("prompt", None, "The text to continue. It may be empty.", str)
    flags.add("input", None, "A file of prompts, one on each line. - is standard input.", str)
    flags.add("max_new_tokens", 100, "Most tokens to add.")
    flags.add("temperature", None, "Divides the logits. 0 is greedy. Default: the model's own, or 1.", float)
    flags.add(
        "top_k", None, "Sample among this many of the likeliest tokens. Default: the model's own, or 0: all.", int
    )
    flags.add(
        "top_p", None, "Sample among the fewest tokens with this probability. Default: the model's own, or 1.", float
    )
    flags.add("seed", 0, "Decides the samples.")
    flags.add("batch_size", 16, "Prompts that a device continues at once.")
    flags.add("json", False, 'Print {"continuations": [...]}, which keeps those with newlines apart.')
    flags.add_reading()


def run(flags: Flags) -> None:
    require((flags.prompt is None) != (flags.input is None), "Give either --prompt or --input.", 'Try --prompt="Once".')
    from transformer_jax.decoding.generation import generate
    from transformer_jax.decoding.sampling import Sampling

    given = flags.present(["temperature", "top_k", "top_p"])
    Sampling(**given)  # A bad option should not wait for the weights.
    if flags.input is None:
        common.warn_of_unused(flags, READING, "without --input")
        prompts = [common.typed(flags.prompt)]
    else:
        (inputs,) = common.files(flags.input)
        prompts = list(common.reader(flags, texts=inputs).lines(inputs, "text"))
    streams = len(prompts) == 1 and sys.stdout.isatty() and not flags.json
    stream = (lambda text: print(text, end="", flush=True)) if streams else None
    runtime = common.open_model(flags)
    how = Sampling.of(runtime.config.decode, **given)
    continuations = generate(runtime, prompts, flags.max_new_tokens, how, flags.seed, flags.batch_size, stream)
    if flags.json:
        print(strict_json({"continuations": continuations}))
    else:
        for continuation in continuations:
            print("" if streams else continuation)
