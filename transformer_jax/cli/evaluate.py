"""Measure BLEU and chrF on a test set, or a language model's perplexity on a text.

Example:
  transformer-jax evaluate --model=runs/multi30k --source=test.en --reference=test.de --json
"""

from typing import Any

from transformer_jax.cli import common
from transformer_jax.cli.flags import Flags
from transformer_jax.cli.translate import HANDLING, add_handling, handling
from transformer_jax.config.fields import require
from transformer_jax.files import strict_json


def add_data(flags: Flags) -> None:
    flags.add("source", None, "Sentences to translate, or a table with both sides.", str)
    flags.add("reference", None, "Their translations. Repeat it for several references.", list)
    flags.add("text", None, "The text on which to evaluate a language model.", str)
    flags.add_setting("documents", "data.documents")
    flags.add_reading()


def read_data(flags: Flags) -> Any:
    """Each source with its references, or for --text the parts of each document."""
    require(
        (flags.source is None) != (flags.text is None) and (flags.text is None or flags.reference is None),
        "It is not clear what to evaluate on.",
        "Give --source and --reference for a translation model, or --text for a language model.",
    )
    sources, texts, *references = common.files(flags.source, flags.text, *flags.reference or [])
    reader = common.reader(flags, sources, [name for names in references for name in names], texts)
    if sources:
        common.warn_of_unused(flags, ["documents", "context", "stride"], "without --text")
        return reader.test_set(sources, references)
    for_sources = [*flags.settings("decode"), *HANDLING, "batch_size"]
    common.warn_of_unused(flags, for_sources, "without --source")
    return [list(parts) for parts in reader.documents(texts, reader.options.documents)]


def define(flags: Flags) -> None:
    flags.add_model(hosts=True)
    add_data(flags)
    flags.add_decoding()
    flags.add_decoding(["bleu_tokenizer"])
    add_handling(flags)
    flags.add("batch_size", 0, "Sentences that a device decodes at once. 0: by beam size.")
    flags.add("context", 0, "Tokens in a window of --text. 0: as in training.")
    flags.add("stride", 0, "Tokens between the starts of two windows. 0: the context, so that none overlap.")
    flags.add_masks()
    flags.add("json", False, "Print one JSON object.")


def run(flags: Flags) -> None:
    data, runtime = read_data(flags), common.open_model(flags)
    from transformer_jax.decoding.translation import Translator
    from transformer_jax.evaluation.reports import evaluate_text, evaluate_translation

    if flags.text is None:
        translator = Translator(runtime, flags.decoding(runtime.config.decode), flags.batch_size, 1, handling(flags))
        result = evaluate_translation(translator, data, choose=flags.bleu_tokenizer is None)
    else:
        result = evaluate_text(runtime, data, flags.context, flags.stride)
    rows = [f"{name:<14} {round(value, 4) if isinstance(value, float) else value}" for name, value in result.items()]
    with common.output_lines("-") as write:
        write([strict_json(result)] if flags.json else rows)
