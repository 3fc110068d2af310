"""What a study would run, with nothing trained and no file read or written."""

from typing import Any

from transformer_jax.model.parameters import count_parameters
from transformer_jax.studies.design import Study
from transformer_jax.training.costs import flops_per_token
from transformer_jax.training.starting import as_it_will_run


def preview(study: Study) -> dict[str, Any]:
    rows = []
    for variant in study.variants:
        config = as_it_will_run(study.baseline.override(variant.changes))
        sizes = {"parameters": count_parameters(config.model), "flops_per_token": flops_per_token(config)}
        rows.append({"name": variant.name, "changes": variant.changes, **sizes})
    return {"variants": rows, "same_as": study.aliases, "seeds": study.seeds, "runs": len(study.runs())}
