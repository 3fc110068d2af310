"""Gives fingerprints to the results of a study that was stored without them, where its folder vouches for them."""

from etils import epath

from transformer_jax.config import Config
from transformer_jax.config.fields import Affects
from transformer_jax.config.tree import differences, setting_named
from transformer_jax.files import write_json
from transformer_jax.studies.arms import Arm, Run
from transformer_jax.studies.folder import Stored
from transformer_jax.studies.results import read_or_nothing
from transformer_jax.training.logging.metrics import read_metrics, series


def _differ(old: Config, new: Config, least: Affects, most: Affects) -> bool:
    settings = map(setting_named, differences(old, new))
    return any(least <= setting.affects <= most and not setting.local for setting in settings)


def _is_trained_as(run: Run, baseline: Arm, folder: epath.Path) -> bool:
    if own := read_or_nothing(folder / "config.json"):
        asked, trained = run.arm.inputs.resolved(run.config), Config.from_dict(own)
        return own.get("corpus") == run.arm.inputs.texts and not _differ(trained, asked, Affects.STOPPING, max(Affects))
    # `study.json` knows only the baseline's text, and may have been rewritten for another number of steps.
    steps, has_ended = series(read_metrics(folder), "loss")[0], read_or_nothing(folder / "result.json").get("scores")
    return run.arm.inputs.texts == baseline.inputs.texts and (not has_ended or steps[-1:] in ([], [run.steps]))


def adopt(stored: Stored, arms: list[Arm], workdir: epath.Path) -> None:
    """The stored baseline is trained like the first of the `arms`, which are neither scaled nor matched."""
    baseline, before = arms[0], Config.from_dict(stored["baseline"])
    tested_on = {name: digest for name, digest in stored["corpus"].items() if name.startswith("data.test")}
    now = {name: digest for name, digest in baseline.inputs.scored_texts.items() if name.startswith("data.test")}
    scored_alike = tested_on == now and not _differ(before, baseline.config, Affects.SCORES, Affects.SCORES)
    for run in (Run(arm, "seed", seed) for arm in arms for seed in stored["seeds"]):
        folder = workdir / "runs" / run.place
        if not folder.exists() or (folder / "run.json").exists() or not _is_trained_as(run, baseline, folder):
            continue
        if result := read_or_nothing(folder / "result.json"):
            tokenizer = f"tok:{run.arm.inputs.bleu_tokenizer}|"
            counted = (
                result.get("counts", {}) if scored_alike and tokenizer in result.get("signature", tokenizer) else {}
            )
            result |= {
                "fingerprint": run.fingerprint,
                "scored": {name: run.scoring_fingerprint(name) for name in counted},
                "dev_loss": min(series(read_metrics(folder), "dev_loss")[1], default=None),
                "seconds": None,
                "code": [{"versions": result.get("versions"), "commit": result.get("commit"), "package": None}],
            }
            write_json(folder / "result.json", result, indent=None)
        write_json(folder / "run.json", {"fingerprint": run.fingerprint, "recipe": run.recipe})
