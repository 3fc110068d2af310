import json
import signal

from tests.helpers import as_flags, finish, metrics, start, wait_until


def scores(workdir):
    return {
        row["name"]: [run.get("scores") for run in row["runs"]]
        for row in json.loads((workdir / "report.json").read_text())["variants"]
    }


def test_a_killed_study_ends_like_one_done_in_shards_and_failures_stay_in_the_table(tiny, tmp_path, cli):
    """With a language model, which compiles the least. The stored study is of a translation model."""
    text = {f"data.{split}_{side}": "" for split in ("train", "dev") for side in ("source", "target")}
    text |= {
        "data.train_text": tiny.data.train_target,
        "data.dev_text": tiny.data.dev_target,
        "model.encoder_layers": 0,
    }
    command = [
        "ablate",
        *as_flags(tiny.override(text | {"data.vocab_size": 320})),
        "--seeds=1",
        "--vary=train.steps=25",
    ]
    killed, sharded = tmp_path / "killed", tmp_path / "sharded"

    study = start(*command, f"--workdir={killed}")
    wait_until(lambda: any(len(metrics(run)) > 6 for run in killed.glob("runs/steps*/seed-0")), study)
    study.kill()
    finish(study, -signal.SIGKILL)
    assert "With one seed" in cli(*command, f"--workdir={killed}").out
    assert len(list(killed.glob("cache/*"))) == 2

    assert "0, 1 pending" in cli(*command, f"--workdir={sharded}", "--shard=1/2").out
    cli(*command, f"--workdir={sharded}", "--shard=0/2")
    assert scores(killed) == scores(sharded) and scores(killed)["baseline"] != scores(killed)["train.steps=25"]

    table = cli(*command[:-1], f"--workdir={killed}", "--vary=train.learning_rate=1e30").out
    assert "0, 1 diverged" in table and "train.steps=25" in table
    assert "another baseline: model.d_ff" in cli(*command, f"--workdir={killed}", "--model.d_ff=8", status=2).err
