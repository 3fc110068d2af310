import json
import sys
import textwrap

import pytest

from tests.helpers import IDEAS, finish, random_bundle, start
from transformer_jax import components
from transformer_jax.config import Config, ModelConfig, UserError, preset, registry
from transformer_jax.config.plugins import load_plugins
from transformer_jax.config.signatures import REQUIRED, arguments_of
from transformer_jax.loading.models import load_bundle
from transformer_jax.model import count_parameters
from transformer_jax.storage.native import export_native

pytestmark = pytest.mark.usefixtures("plugged")
HEAD = "from transformer_jax import components\n"


def test_what_is_read_from_a_built_in_file_is_what_its_code_takes():
    built_in = [one for one in registry.every() if not one.plugin]
    assert {one.kind for one in built_in} >= {*registry.MODEL_KINDS, *registry.TRAIN_KINDS}
    for component in built_in:
        arguments = arguments_of(component.code)
        assert component.inputs == tuple(a.name for a in arguments if a.default is REQUIRED) and component.summary
        assert component.own({}) == {a.name: a.default for a in arguments if a.default is not REQUIRED}


def test_help_and_the_list_of_components_import_no_jax_and_start_python_once():
    code = """
        import os, sys
        os.environ.pop("GLIBC_TUNABLES", None)
        os.execv = None
        from transformer_jax.cli.main import run
        for sys.argv[1:] in (["train", "--helpfull"], ["components"]):
            try:
                run()
            except SystemExit as end:
                assert end.code == 0 and "jax" not in sys.modules
    """
    assert finish(start(python=["-c", textwrap.dedent(code)]))[0].count("--muon.decay") == 2


def test_a_components_settings_are_flags_with_types_and_help(cli):
    listed = json.loads(cli("components", f"--plugin={IDEAS}", "--json").out)
    assert listed["mlp"]["narrow"]["settings"]["narrow.width"] == {
        "default": 16,
        "choices": [],
        "help": "of its inside.",
    }
    assert listed["mlp"]["narrow"]["plugin"] == str(IDEAS) and listed["mlp"]["dense"]["plugin"] is None

    def parameters(*flags):
        return json.loads(cli("plan", "--preset=demo", "--json", "--model.mlp=narrow", *flags).out)["parameters"]

    assert parameters("--narrow.width=17") - parameters() == 4 * (64 + 1 + 64)
    assert "whole number" in cli("plan", "--model.mlp=narrow", "--narrow.width=wide", status=2).err
    assert "Did you mean late" in cli("plan", "--train.schedule=halving", "--halving.when=lat", status=2).err


def test_a_setting_of_a_component_that_is_not_in_use_is_refused(cli):
    assert "Add --model.mlp=narrow" in cli("plan", "--narrow.width=16", status=2).err
    assert "Add --train.optimizer=muon" in cli("plan", "--muon.decay=independent", status=2).err


def test_settings_are_stored_with_their_defaults_and_leave_with_their_component():
    config = preset("demo").override({"model.mlp": "dense/narrow", "model.activation": "leaky", "leaky.slope": "0/.5"})
    own = {"leaky.slope": "0.0/0.5", "narrow.width": 16, "muon.decay": "scaled"}
    assert (
        config.to_dict()["components"].items() >= own.items()
        and Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    )
    assert dict(config.model.layer(1).settings)["leaky.slope"] == 0.5
    assert "narrow.width" not in config.override({"model.mlp": "dense"}).flat()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('components.register("mpl", "a")', "Did you mean mlp"),
        ('components.register("activation", "a/b")', "cannot be called"),
        ('components.register("activation", "relu")(abs)', "has the name of the activation 'relu'"),
        ('components.register("activation", "leaky")(abs)', r"has the name of the activation 'leaky' \(.*ideas.py"),
        ('components.register("schedule", "leaky")(lambda slope=1: 1)', "both have the flag --leaky.slope"),
        ('components.register("mlp", "bare")(abs)', "not a Flax module"),
        ("x = (", "SyntaxError"),
        ("import no_such_library", "No module named 'no_such_library'"),
    ],
)
def test_a_mistake_in_a_plugin_names_its_file_and_line(tmp_path, code, message):
    (path := tmp_path / "idea.py").write_text(HEAD + code)
    with pytest.raises(UserError, match=message) as error:
        load_plugins([str(path)])
    assert f'File "{path}", line 2' in str(error.value)


def test_an_exception_while_a_command_runs_a_plugin_shows_the_line(cli):
    told = cli("plan", "--preset=demo", "--model.activation=misspelt", status=2).err
    assert "faulty.py" in told and "return jnp.maximun(x, 0)" in told and len(told.splitlines()) < 6


def test_a_plugin_is_a_file_or_a_module_and_owns_the_files_beside_it_that_it_imports(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "curve_maths.py").write_text("def curve(x):\n    return x\n")
    code = "import os\nfrom curve_maths import curve\ncomponents.register('activation', 'curved')(curve)"
    (tmp_path / "curve_idea.py").write_bytes(b"\xef\xbb\xbf" + (HEAD + code).replace("\n", "\r\n").encode())
    (tmp_path / "flags").write_text("--plugin=curve_idea\n")
    assert "curved" in cli("components", "--flagfile=flags", "--plugin=curve_idea.py").out
    assert list(registry.find("activation", "curved").plugin.hashes) == ["curve_idea.py", "curve_maths.py"]
    assert "no plugin file" in cli("components", "--plugin=none.py", status=2).err
    assert "no module" in cli("components", "--plugin=no.such", status=2).err


def test_running_a_notebook_cell_again_replaces_its_component_everywhere():
    cell = """
        import flax.linen as nn
        @components.register("norm", "cell")
        class Cell(nn.Module):
            @nn.compact
            def __call__(self, x):
                return x + self.param("shift", nn.initializers.zeros, ({},)).sum()
    """
    counts, digests = [], set()
    for size in (1, 3):
        exec(textwrap.dedent(cell).format(size), {"components": components, "__name__": "__main__"})
        counts.append(count_parameters(ModelConfig(0, 1, 8, 8, 1, vocab_size=8, norm="cell")))
        digests.add(registry.find("norm", "cell").plugin.digest)
    assert counts[1] - counts[0] == 4 and len(digests) == 2


def test_a_later_built_in_gives_way_to_a_plugin_and_no_run_is_opened_with_the_other(tmp_path, monkeypatch, caplog):
    export_native(random_bundle(activation="squared_relu"), tmp_path / "built-in")
    (tmp_path / "idea.py").write_text(HEAD + 'components.register("activation", "squared_relu")(lambda x: x)')
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_PLUGGED", {})
        load_plugins([str(tmp_path / "idea.py")])
        assert "takes the place" in caplog.text and registry.find("activation", "squared_relu").code(-3) == -3
        export_native(random_bundle(activation="squared_relu"), tmp_path / "own")
        with pytest.raises(UserError, match="trained with the built-in activation squared_relu"):
            load_bundle(tmp_path / "built-in")
    assert registry.find("activation", "squared_relu").code(-3) == 0
    with pytest.raises(UserError, match="--plugin"):
        load_bundle(tmp_path / "own")
