"""Train a baseline and its variants with several seeds, and report their differences.

Example:
  transformer-jax ablate --preset=multi30k --vary=model.positions=learned,none --seeds=3 --workdir=runs/positions
"""

import re
from typing import Any

from transformer_jax.cli.flags import Flags
from transformer_jax.config.fields import require
from transformer_jax.errors import UserError


def define(flags: Flags) -> None:
    flags.add("workdir", None, "The study's folder, local or gs://. The same command goes on with it.", str)
    flags.add("study", None, "A TOML file that describes the study. Flags override it.", str)
    flags.add("vary", [], "FIELD=A,B gives a variant for each value. It may be repeated.")
    flags.add("grid", False, "Combine the values of all varied fields, and not one field at a time.")
    flags.add("seeds", 3, "Runs of each variant.")
    flags.add("primary", "", "The metric that Holm's correction applies to. Default: bleu, or bits_per_byte.")
    flags.add("shard", "0/1", "I/N does every Nth run from the Ith, counted from 0.")
    flags.add("dry_run", False, "Show the variants and their sizes, and train nothing.")
    flags.add("json", False, "Print one JSON object.")
    flags.add_config()


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard cannot be {text!r}.", "Count from 0: two shards are 0/2 and 1/2.")
    return int(found[1]), int(found[2])


def _preview_text(plan: dict[str, Any]) -> str:
    width = max(len(row["name"]) for row in plan["variants"])
    lines = [f"{'Variant':<{width}}  {'Parameters':>15}  {'FLOPs a token':>13}  Changes"]
    for row in plan["variants"]:
        changes = " ".join(f"--{name}={value}" for name, value in row["changes"].items())
        lines.append(f"{row['name']:<{width}}  {row['parameters']:>15,}  {row['flops_per_token']:>13.3g}  {changes}")
    lines += [f"{name} is the same as {twin}." for name, twin in plan["same_as"].items()]
    return "\n".join([*lines, f"{plan['runs']} runs, with the seeds {plan['seeds']}."])


def run(flags: Flags) -> None:
    from transformer_jax.files import strict_json, to_path
    from transformer_jax.studies.design import make_study, parse_vary, read_study_file

    require(flags.workdir or flags.dry_run, "--workdir is missing.", "Name a folder for the study, or add --dry_run.")
    plan = (read_study_file(flags.study) if flags.study else {}) | flags.present(["preset", "seeds", "primary", "grid"])
    plan["baseline"] = plan.get("baseline", {}) | flags.settings()
    plan["vary"] = plan.get("vary", {}) | parse_vary(flags.vary)
    study, shard = make_study(plan), _shard(flags.shard)
    import jax

    jax.config.update("jax_platforms", "cpu")  # The chips are for the runs, which have processes of their own.
    from transformer_jax.studies import folder, preview, report, runner, tables

    if flags.dry_run:
        print((strict_json if flags.json else _preview_text)(preview.preview(study)))
        return
    workdir = to_path(flags.workdir)
    study = folder.as_begun(plan, workdir)
    whole = folder.register(study, workdir)
    runner.run_study(study, workdir, *shard)
    content = report.write_report(whole, workdir)
    print((strict_json if flags.json else tables.markdown)(content).rstrip())
    statuses = {run["status"] for row in content["variants"] for run in row["runs"]}
    require(statuses != {"crashed"}, "Every run crashed.", "The report says why. Mend that, and run this again.")
