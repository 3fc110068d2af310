import json

import pytest

from tests.helpers import ROOT

# Millions of parameters in Table 3 of Vaswani et al. 2017.
PUBLISHED = {
    "baseline": 65, "A: 1 head": 65, "A: 4 heads": 65, "A: 16 heads": 65, "A: 32 heads": 65, "B: d_k 16": 58,
    "B: d_k 32": 60, "C: 2 layers": 36, "C: 4 layers": 50, "C: 8 layers": 80, "C: d_model 256": 28,
    "C: d_model 1024": 168, "C: d_ff 1024": 53, "C: d_ff 4096": 90, "D: dropout 0.0": 65, "D: dropout 0.2": 65,
    "D: smoothing 0.0": 65, "D: smoothing 0.2": 65, "E: learned positions": 65, "big": 213,
}  # fmt: skip


@pytest.fixture
def dry_run(cli):
    return lambda *flags: json.loads(cli("ablate", "--dry_run", "--json", *flags).out)


def test_table_3_has_the_published_sizes(dry_run):
    sizes = {
        row["name"]: row["parameters"] / 1e6
        for row in dry_run(f"--study={ROOT}/experiments/table3_wmt14.toml")["variants"]
    }
    assert sizes == pytest.approx(PUBLISHED, rel=0.07)


def test_one_factor_at_a_time_or_a_grid_and_no_variant_twice(dry_run, tmp_path):
    flags = [
        "--preset=demo",
        "--vary=model.norm=layer,rms",
        "--vary=model.d_k=16,8",
        "--seeds=2",
        f"--workdir={tmp_path}/a",
    ]
    single, grid = dry_run(*flags), dry_run(*flags, "--grid")
    assert [row["changes"] for row in single["variants"]] == [{}, {"model.norm": "rms"}, {"model.d_k": 8}]
    assert single["same_as"] == {"model.norm=layer": "baseline", "model.d_k=16": "baseline"}
    assert (single["runs"], grid["runs"]) == (6, 8) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--vary=model.num_heads=2,7", "'model.num_heads=7' is invalid"),
        ("--vary=model.positons=none", "Did you mean model.positions"),
        ("--vary=model.norm", "has no values"),
        ("--vary=train.seed=1,2", "must share"),
        ("--vary=model.encoder_layers=0", "not the same kind"),
        ("--shard=2/2", "Count from 0"),
        ("--primary=blue", "Did you mean bleu"),
        ("--study=none.toml", "no study file"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(cli, tmp_path, flag, message):
    assert (
        message in cli("ablate", "--preset=demo", "--vary=model.norm=rms", flag, f"--workdir={tmp_path}", status=2).err
    )
    assert not list(tmp_path.iterdir())
