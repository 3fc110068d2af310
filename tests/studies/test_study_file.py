import pytest

from transformer_jax.config import UserError
from transformer_jax.studies.study_file import normalised, read_study_file


def read(tmp_path, text):
    (path := tmp_path / "study.toml").write_text(text)
    return read_study_file(str(path))


def test_lists_of_weights_and_files_are_what_their_flags_would_be(tmp_path):
    request = read(
        tmp_path,
        "baseline.data = { weights = [3, 1], train_text = ['a.txt', 'b.txt'] }\nbaseline.model.window = [4, 0]\n"
        "vary.data.weights = [[1, 1], '1:3']\nvariants.other.data.train_text = ['c.txt', 'b.txt']",
    )
    assert request["baseline"] == {"data.weights": "3,1", "data.train_text": "a.txt,b.txt", "model.window": [4, 0]}
    assert request["vary"] == {"data.weights": ["1,1", "1:3"]}
    assert request["variants"] == {"other": {"data.train_text": "c.txt,b.txt"}}


@pytest.mark.parametrize(
    "text",
    [
        "title = " + "[" * 5000 + "]" * 5000,
        "baseline = " + "{ a = " * 5000 + "1" + " }" * 5000,
        "baseline" + ".a" * 200_000 + " = 1",
        "\n" * 2_000_000,
    ],
    ids=["arrays", "tables", "key", "long"],
)
def test_a_file_past_the_limits_is_refused(tmp_path, text):
    with pytest.raises(UserError, match="too deeply nested"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "options",
    [["comment=a\ntouch b"], ["comment=a\rb"], ["a\ntouch b"], ["a b=c"], {"comment": ["a\nb"]}, {"a\nb": True}],
)
def test_nothing_but_one_option_on_one_line_reaches_sbatch(options):
    with pytest.raises(UserError, match="for sbatch"):
        normalised({"slurm": options}, "the command")
    assert normalised({"slurm": ["comment=a b", "exclusive"]}, "")["slurm"] == {"comment": "a b", "exclusive": True}
