"""A study's workdir: `study.json`, a shared token cache, and `runs/VARIANT/seed-N/` with a `result.json` in each."""

import dataclasses
import tempfile
from typing import Any

from etils import epath

from transformer_jax.config import Config, resolving
from transformer_jax.config.run import FILE_FIELDS
from transformer_jax.config.tree import describe, differences
from transformer_jax.data.corpus import SPLITS, find_corpus
from transformer_jax.errors import UserError
from transformer_jax.files import read_json, write_json
from transformer_jax.storage.description import FORMAT_VERSION, require_readable
from transformer_jax.studies.design import Study, Variant, make_study

# These change no score beyond rounding. Files may move, since their content is what is compared.
_INCIDENTAL = (
    *("parallel.", "data.dir", "data.cache_dir", "model.remat", "model.scan_layers", "model.attention_kernel"),
    *(f"train.{name}" for name in ("micro_batch_tokens", "log_every", "keep_checkpoints", "profile_steps")),
    *(f"data.{name}" for name in FILE_FIELDS),
)


def run_folder(workdir: epath.Path, variant: Variant, seed: int) -> epath.Path:
    return workdir / "runs" / variant.folder / f"seed-{seed}"


def read_result(run: epath.Path) -> dict[str, Any]:
    """Its `status` is `done`, `diverged`, `crashed` or `pending`."""
    return read_json(run / "result.json") if (run / "result.json").exists() else {"status": "pending"}


def _fingerprints(study: Study) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        for variant in study.variants:
            if any(field.startswith("data.") for field in variant.changes):
                find_corpus(study.baseline.override(variant.changes), scratch)
        corpus = find_corpus(study.baseline, scratch)
        if len(corpus.splits) == 1:
            raise UserError("The study has nothing to be scored on.", "Give it a dev set, and if you can a test set.")
        return corpus.fingerprints(SPLITS)


def as_begun(plan: dict[str, Any], workdir: epath.Path) -> Study:
    """The study of this plan, with its preset as it was when the workdir's runs began."""
    study = make_study(plan)
    if not (workdir / "study.json").exists():
        return study
    stored = read_json(workdir / "study.json")
    require_readable(stored, workdir)
    begun = resolving.as_begun(study.baseline, resolving.Resolved(Config.from_dict(stored["baseline"])))
    kept = {name: new for name, (_, new) in differences(study.baseline, begun).items()}
    return make_study(plan | {"baseline": plan.get("baseline", {}) | kept})


def register(study: Study, workdir: epath.Path) -> Study:
    """Records the study, and returns it joined with the variants and seeds that the workdir had before."""
    path, corpus = workdir / "study.json", _fingerprints(study)
    if path.exists():
        stored = read_json(path)
        require_readable(stored, workdir)
        changes = differences(Config.from_dict(stored["baseline"]), study.baseline)
        changes = {name: values for name, values in changes.items() if not name.startswith(_INCIDENTAL)}
        texts = sorted(name for name in corpus | stored["corpus"] if corpus.get(name) != stored["corpus"].get(name))
        unlike = describe(changes) or f"the text of {', '.join(texts)}"
        if (changes or texts) and any(workdir.glob("runs/*/*/checkpoints")):
            raise UserError(
                f"{workdir} holds a study with another baseline: {unlike}.",
                "Go on with its own settings, or name a new --workdir.",
            )
        if not changes and not texts:
            taken = {variant.folder for variant in study.variants} | {variant.name for variant in study.variants}
            earlier = [v for v in map(Variant._make, stored["variants"]) if not taken & {v.folder, v.name}]
            seeds = sorted({*study.seeds, *stored["seeds"]})
            study = dataclasses.replace(study, variants=study.variants + earlier, seeds=seeds)
    elif any((workdir / name).exists() for name in ("config.json", "report.md", "report.json", "report.tex")):
        raise UserError(f"{workdir} holds something other than a study.", "Name a new --workdir.")
    content = {"baseline": study.baseline.to_dict(), "variants": study.variants, "seeds": study.seeds, "corpus": corpus}
    write_json(path, {"format_version": FORMAT_VERSION, "kind": "study", **content})
    return study
