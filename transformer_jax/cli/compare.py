"""Show finished runs side by side: the settings in which they differ, their dev scores and their costs.

Example:
  transformer-jax compare runs/sinusoidal runs/rotary
"""

from transformer_jax.cli.flags import Flags


def define(flags: Flags) -> None:
    flags.add("run", [], "A run folder. A bare word is one too.")
    flags.add("json", False, "Print one JSON object.")


def as_flags(arguments: list[str]) -> list[str]:
    pairs = zip(["", *arguments], arguments, strict=False)
    return [
        word if word.startswith("-") or before in ("--plugin", "--run") else f"--run={word}" for before, word in pairs
    ]


def run(flags: Flags) -> None:
    from transformer_jax.files import strict_json
    from transformer_jax.studies.compare import as_text, compare_runs

    print((strict_json if flags.json else as_text)(compare_runs(flags.run)))
