"""Decoding speed beside Transformers and CTranslate2.

    python experiments/benchmarks/decoding.py t5 gpt2
    python experiments/benchmarks/decoding.py t5 gpt2 --weights=int8
    python experiments/benchmarks/decoding.py one-line --model=runs/multi30k

t5 times the whole process, after one untimed run that fills the compilation cache. gpt2 times generation alone.
"""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import sacrebleu
from harness import DATA, OURS, Run, ours, python, race, script

T5, GPT2, PREFIX = "google-t5/t5-small", "openai-community/gpt2", "translate English to German: "
PROMPT = "The player in the penalty box scored a"
ENGINES = {"float32": (OURS, "Transformers", "CTranslate2"), "int8": (OURS, "CTranslate2")}


def converted(model: str, folder: Path) -> Path:
    python("-m", "ctranslate2.converters.transformers", f"--model={model}", f"--output_dir={folder / 'converted'}")
    return folder / "converted"


def t5(folder: Path, options: argparse.Namespace) -> None:
    sources, references = (
        (DATA / f"wmt14/newstest2014.{side}").read_text("utf-8").splitlines()[: options.sentences]
        for side in ("en", "de")
    )
    (folder / "input").write_text("".join(f"{PREFIX}{line}\n" for line in sources), "utf-8")
    weights, bleu = converted(T5, folder), {}

    def translate(engine: str) -> tuple[float, Run]:
        if engine == OURS:
            search = ["--beam_size=4", "--length_penalty=0.6", "--length_offset=5", "--early_stopping=on"]
            search += ["--split_sentences=false", f"--int8={options.weights == 'int8'}"]
            run = ours("translate", f"--model={T5}", f"--input={folder / 'input'}", *search)
        else:
            run = script("engines.py", "translate", engine, options.weights, T5, weights, folder / "input")
        bleu[engine] = sacrebleu.corpus_bleu(run.output.splitlines(), [references]).score
        return len(sources) / run.seconds, run

    translate(OURS)
    contestants = {engine: functools.partial(translate, engine) for engine in ENGINES[options.weights]}
    race(f"t5-small, beam 4, the first {len(sources)} of newstest2014: sentences/s", contestants, options.rounds)
    print("BLEU:", ", ".join(f"{engine} {score:.2f}" for engine, score in bleu.items()))


def gpt2(folder: Path, options: argparse.Namespace) -> None:
    weights = converted(GPT2, folder)

    def generate(engine: str) -> tuple[float, Run]:
        run = script("engines.py", "generate", engine, options.weights, GPT2, weights, PROMPT)
        return float(run.output), run

    race(
        "GPT-2, one prompt, greedy: tokens/s",
        {e: functools.partial(generate, e) for e in ENGINES[options.weights]},
        options.rounds,
    )


def one_line(folder: Path, options: argparse.Namespace) -> None:
    (folder / "input").write_text("A dog runs through the snow.\n")
    _, *runs = (
        ours("translate", f"--model={options.model}", f"--input={folder / 'input'}") for _ in range(options.rounds + 1)
    )
    seconds = [run.seconds for run in runs]
    print(
        f"One line, from start to exit: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    )


def main() -> None:
    benchmarks = {"t5": t5, "gpt2": gpt2, "one-line": one_line}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weights", choices=ENGINES, default="float32")
    parser.add_argument("--sentences", type=int, default=256)
    parser.add_argument("--model", default="runs/multi30k")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](Path(folder), options)


if __name__ == "__main__":
    main()
