import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.cli import evaluate, inspect, train
from transformer_jax.cli.flag_files import expanded, parse_line
from transformer_jax.cli.flags import Flags
from transformer_jax.config import UserError


def parsed(command, *arguments):
    flags = Flags()
    command.define(flags)
    flags.parse(list(arguments))
    return flags


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    [
        '--decode.prefix="på svenska: "',
        "--decode.prefix='på svenska: '  # For T5",
        '  --decode.prefix "på svenska: " \\',
        '"--decode.prefix=på svenska: "',
        "--decode.prefix=på svenska: ",
    ],
)
def test_a_flag_file_means_what_the_command_line_does(tmp_path, encoding, line):
    (tmp_path / "flags").write_bytes(f"--workdir=C:\\my runs \r\n\r\n# Why\r\n{line}\r\n".encode(encoding))
    flags = parsed(train, "--flagfile", f"{tmp_path}/flags")
    assert (flags.workdir, flags.config().decode.prefix) == ("C:\\my runs", "på svenska: ")


def test_flag_files_nest_but_not_in_a_circle(tmp_path):
    (tmp_path / "a").write_text(f"--x=1\n--flagfile={tmp_path}/b\n--z=3  # Last")
    (tmp_path / "b").write_text("--y=2")
    assert list(expanded([f"--flagfile={tmp_path}/a"])) == ["--x=1", "--y=2", "--z=3"]
    (tmp_path / "b").write_text(f"--flagfile={tmp_path}/a")
    with pytest.raises(UserError, match="includes itself"):
        list(expanded([f"--flagfile={tmp_path}/a"]))


@given(st.text("a \"'#=-é"))
def test_any_quoted_value_comes_back(value):
    assert parse_line('--x="{}"'.format(value.replace('"', '\\"'))) == [f"--x={value}"]


@pytest.mark.parametrize(
    "line",
    [
        "--workdir=a --train.steps=5",
        "--decode.prefix=“a: ”",
        '--workdir= "a"',
        "--decode.prefix=a: # Why",
        '--workdir="a',
    ],
)
def test_a_line_that_could_mean_two_things_is_refused(tmp_path, line):
    (tmp_path / "flags").write_text(f"# It's mine\n{line}\n", "utf-8")
    with pytest.raises(UserError, match="flags, line 2"):
        parsed(train, f"--flagfile={tmp_path}/flags")


def test_a_repeated_file_flag_adds_files_and_two_places_are_refused():
    config = parsed(train, "--workdir=a", "--workdir=a", "--data.train_text=a,b", "--data.train_text", "c").config()
    assert config.data.train_text == "a,b,c"
    flags = parsed(evaluate, "--model=a", "--source=a", "--source=b", "--reference=c", "--reference=d")
    assert (flags.source, flags.reference) == ("a,b", ["c", "d"])
    for command, name in [(evaluate, "model"), (train, "workdir"), (inspect, "output"), (inspect, "text")]:
        with pytest.raises(UserError, match=f"--{name} takes one value, and has a and b"):
            parsed(command, f"--{name}=a", f"--{name}", "b")


def test_what_follows_a_flag_file_overrules_it_aloud_and_what_is_typed_is_never_overruled(tmp_path, caplog):
    (tmp_path / "flags").write_text("--model=a\n--source=a\n--source=b\n--reference=a")
    file = f"--flagfile={tmp_path}/flags"
    assert parsed(evaluate, file).source == "a,b"
    flags = parsed(evaluate, file, "--model=m", "--source=c", "--source=d", "--reference=b", "--reference=c")
    assert (flags.model, flags.source, flags.reference) == ("m", "c,d", ["b", "c"])
    assert "--model=m overrules --model=a of" in caplog.text
    with pytest.raises(UserError, match="--source=c would be overruled"):
        parsed(evaluate, "--source=c", file)
