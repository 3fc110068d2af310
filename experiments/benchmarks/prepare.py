"""A large corpus: how soon a run starts on it, and how fast `prepare` is beside the tokenizer library alone.

    TRANSFORMER_JAX_DATA=data python experiments/benchmarks/prepare.py --folder=/tmp/large

The corpus is passages of the novels in 20 `.jsonl.zst` files. It stays in --folder with what was prepared, so each of
the --parts can be run alone. `prepared` needs `rate` to have run before it.
"""

import argparse
import gzip
import json
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

from harness import DATA, OURS, ours
from tabulate import tabulate
from xopen import xopen

FILES, TOKENS = 20, 5_000_000
PARTS = ("start", "rate", "prepared")
MODEL = ["--preset=modern", "--model.decoder_layers=2", "--model.d_model=64", "--data.max_length=256"]
RECIPE = ["--train.batch_tokens=1024", f"--train.steps={-(-TOKENS // 1024)}"]
Rows = list[tuple[str, str, str]]


def write_corpus(folder: Path, size: float) -> None:
    novels = [gzip.decompress(path.read_bytes()).decode().splitlines() for path in sorted(DATA.glob("novels/train/*"))]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        rng, written = random.Random(number), 0
        with xopen(folder / f"{number:02}.jsonl.zst", "wb", compresslevel=1, threads=0) as file:
            while written < size / FILES:
                first = rng.randrange(len(paragraphs := rng.choice(novels)))
                text = "\n".join(paragraphs[first : first + rng.randint(2, 30)])
                written += file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def cpu_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def library_rate(prepared: Path, text: Path) -> tuple[float, float]:
    """Bytes a second, and a second of processor time, on all cores. The texts are in memory, and no id is kept."""
    if (prepared / "tokenizer.json").exists():
        import tokenizers

        encode = tokenizers.Tokenizer.from_file(str(prepared / "tokenizer.json")).encode_batch_fast
    else:
        import sentencepiece

        encode = sentencepiece.SentencePieceProcessor(model_file=str(prepared / "tokenizer.model")).encode
    with xopen(text, "rb", threads=0) as file:
        lines = file.readlines(50_000_000)
    texts = [json.loads(line)["text"] for line in lines]
    began, used = time.perf_counter(), cpu_seconds(resource.RUSAGE_SELF)
    for start in range(0, len(texts), 256):
        encode(texts[start : start + 256])
    size = sum(map(len, lines))
    return size / (time.perf_counter() - began), size / (cpu_seconds(resource.RUSAGE_SELF) - used)


def first_step(workdir: Path, *flags: str) -> str:
    shutil.rmtree(workdir, ignore_errors=True)
    command = [sys.executable, "-m", OURS, "train", *MODEL, *RECIPE, "--train.log_every=1", f"--workdir={workdir}"]
    began, log = time.perf_counter(), workdir / "metrics.jsonl"
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        while not (log.exists() and log.stat().st_size):
            if process.poll() is not None:
                sys.exit(process.communicate()[1])
            time.sleep(0.05)
        process.kill()
    return f"{time.perf_counter() - began:.1f} s"


def dry_run(*flags: str) -> str:
    return f"{ours('ablate', *MODEL, *RECIPE, '--vary=model.dropout=0.3', '--dry_run', *flags).seconds:.1f} s"


def start(folder: Path, tokenizer: str) -> Rows:
    flags = f"--data.train_text={folder}/text/*", f"--data.tokenizer_from={tokenizer}"
    return [
        (f"First step of a run of {TOKENS:,} tokens, from the text", first_step(folder / "run", *flags), "60 s"),
        ("ablate --dry_run, from the text", dry_run(*flags), "15 s"),
    ]


def rate(folder: Path, tokenizer: str, size: float) -> Rows:
    def prepare(name: str, files: str) -> tuple[float, float, float]:
        shutil.rmtree(folder / name, ignore_errors=True)
        used, flags = cpu_seconds(resource.RUSAGE_CHILDREN), [f"--data.tokenizer_from={tokenizer}"]
        run = ours("prepare", f"--data.train_text={folder}/text/{files}", *flags, f"--output={folder / name}")
        return run.seconds, cpu_seconds(resource.RUSAGE_CHILDREN) - used, run.peak_bytes / 1e9

    (short, _, less), (seconds, used, peak) = prepare("tenth", "0[01].*"), prepare("prepared", "*")
    alone, alone_a_core = library_rate(folder / "prepared", folder / "text/00.jsonl.zst")
    return [
        ("The tokenizer library alone", f"{alone / 1e6:.2f} MB/s", ""),
        ("prepare", f"{size / seconds / 1e6:.2f} MB/s, {seconds:.0f} s, {used / seconds:.2f} cores busy", ""),
        ("prepare / library", f"{size / seconds / alone:.0%} ({size / used / alone_a_core:.0%} by CPU time)", "80%"),
        ("Peak memory of a process: a tenth, and all", f"{less:.2f} GB, {peak:.2f} GB", "1 GB, and no more"),
        ("Time for all / time for a tenth", f"{seconds / short:.1f}", "11"),
    ]


def prepared(folder: Path) -> Rows:
    flag = f"--data.train_text={folder}/prepared"
    return [
        ("First step of that run, from the prepared folder", first_step(folder / "run", flag), "15 s"),
        ("ablate --dry_run, from the prepared folder", dry_run(flag), "15 s"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="Outside the checkout.")
    parser.add_argument("--megabytes", type=int, default=2000, help="Of the corpus, before it is compressed.")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    folder, size, rows = options.folder.resolve() / f"{options.megabytes}MB", options.megabytes * 1e6, Rows()
    if not (folder / "text").exists():
        write_corpus(folder / "unfinished", size)
        (folder / "unfinished").rename(folder / "text")
    if "start" in options.parts:
        rows += start(folder, options.tokenizer)
    if "rate" in options.parts:
        rows += rate(folder, options.tokenizer, size)
    if "prepared" in options.parts:
        rows += prepared(folder)
    print(tabulate(rows, [f"{options.megabytes:,} MB, {options.tokenizer}", "Measured", "Goal"], "github"))


if __name__ == "__main__":
    main()
