"""Translate text, a line for each line.

Example:
  echo "A dog runs." | transformer-jax translate --model=runs/multi30k --beam_size=5
"""

from typing import TYPE_CHECKING

from transformer_jax.cli import common
from transformer_jax.cli.flags import Flags

if TYPE_CHECKING:
    from transformer_jax.decoding.translation import Handling

HANDLING = ("split_sentences", "language", "keep_special_tokens")


def add_handling(flags: Flags) -> None:
    flags.add(
        "split_sentences", None, "Translate each sentence of a line by itself. Default: where one would be lost.", bool
    )
    flags.add("language", "en", "The source's language code, which says what abbreviations end no sentence.")
    flags.add("keep_special_tokens", False, "Leave special tokens, such as T5's <extra_id_0>, in the output.")


def handling(flags: Flags) -> "Handling":
    from transformer_jax.decoding.translation import Handling

    return Handling(**flags.present(HANDLING))


def define(flags: Flags) -> None:
    flags.add_model(hosts=True)
    flags.add_arithmetic()
    flags.add("input", "-", "Sentences, one on each line, or a table. - is standard input.")
    flags.add("output", "-", "The file to write. - is standard output.")
    flags.add_decoding()
    add_handling(flags)
    flags.add("n_best", 1, "Translations of each line, best first, with tabs between them.")
    flags.add("batch_size", 0, "Sentences that a device decodes at once. 0: by beam size.")
    flags.add_masks()
    flags.add_reading()


def run(flags: Flags) -> None:
    (inputs,) = common.files(flags.input)
    if flags.output != "-":
        common.refuse_overwriting(flags.output, inputs)
    reader, runtime = common.reader(flags, inputs), common.open_model(flags)
    from transformer_jax.decoding.translation import Translator

    translate = Translator(
        runtime, flags.decoding(runtime.config.decode), flags.batch_size, flags.n_best, handling(flags)
    )
    with common.output_lines(flags.output) as write:
        for first, lines in common.chunks(reader.lines(inputs, "source", live=True), common.is_live(inputs)):
            write("\t".join(text.replace("\t", " ") for text, _ in found) for found in translate(lines, first))
