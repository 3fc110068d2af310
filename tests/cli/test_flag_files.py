import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.cli import evaluate, train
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


@given(st.text("a \"'#=\\-é"))
def test_any_line_parses_and_any_quoted_value_comes_back(text):
    assert len(parse_line(text)) <= 1
    value = text.replace("\\", "/")
    assert parse_line('--x="{}"'.format(value.replace('"', '\\"'))) == [f"--x={value}"]


def test_a_file_named_twice_is_never_dropped_in_silence(tmp_path, caplog):
    for command, name in [(evaluate, "source"), (evaluate, "model"), (train, "data.train_source"), (train, "workdir")]:
        needed = "--model=a" if command is evaluate else "--workdir=a"
        assert parsed(command, needed, f"--{name}=a", f"--{name}", "b").values[name].value == "b"
        assert f"--{name} is given twice. b is used, and not a." in caplog.text
    (tmp_path / "flags").write_text("--model=a\n--source=a\n--reference=a")
    flags = parsed(
        evaluate, f"--flagfile={tmp_path}/flags", "--source=b", "--source=b", "--reference=b", "--reference=c"
    )
    assert (flags.source, flags.reference) == ("b", ["b", "c"])
