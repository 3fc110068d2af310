import json
import shutil

from tests.helpers import LANGUAGE_MODEL, TRANSLATOR, metrics


def edited(folder, edit):
    path = shutil.copytree(TRANSLATOR, folder) / "config.json"
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    return folder


def test_runs_show_side_by_side_with_the_settings_in_which_they_differ(cli, tmp_path):
    other = edited(
        tmp_path / "other", lambda content: content["train"].update(learning_rate=0.5, steps=10**6, log_every=7)
    )
    found = json.loads(cli("compare", TRANSLATOR, "--json", other).out)
    assert found["runs"][1]["settings"] == {"train.steps": 10**6, "train.learning_rate": 0.5}
    assert found["runs"][0]["dev_loss"] == min(loss for _, loss in metrics(TRANSLATOR, "dev_loss"))
    assert len(found["warnings"]) == 1 and "not finished" in found["warnings"][0]
    assert "train.learning_rate" in cli("compare", TRANSLATOR, other).out


def test_what_cannot_be_compared_is_refused(cli, tmp_path):
    other = edited(tmp_path / "other", lambda content: content["corpus"].update({"data.dev_target": "0"}))
    assert "different dev sets" in cli("compare", TRANSLATOR, other, status=2).err
    assert "not a run folder" in cli("compare", TRANSLATOR, LANGUAGE_MODEL, status=2).err
    assert "two or more" in cli("compare", TRANSLATOR, status=2).err
