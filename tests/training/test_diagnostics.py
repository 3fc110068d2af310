import numpy as np
import pytest

from tests.helpers import as_flags, metrics, random_parameters, small_model
from tests.parallel.gradients import loss_and_gradients
from transformer_jax.model.parameters import flatten
from transformer_jax.training.logging import diagnostics


@pytest.mark.slow
def test_what_is_logged_is_the_same_on_two_devices_and_under_a_scan_and_changes_no_gradient():
    model = {"model.encoder_layers": 1, "model.decoder_layers": 3, "model.window": "4/0", "parallel.cpu_devices": 1}
    plain, watched = loss_and_gradients(**model), loss_and_gradients(**model, train__log_layers=True)
    split = {"model.scan_layers": True, "parallel.cpu_devices": 2, "train.micro_batch_tokens": 50}
    scanned = loss_and_gradients(**model | split, train__log_layers=True)
    assert len(watched) - len(plain) == 3 * 4 and scanned.keys() == watched.keys()
    for name, value in watched.items():
        np.testing.assert_allclose([scanned[name], plain.get(name, value)], [value] * 2, 1e-4, 1e-6, err_msg=name)
    # No query of a window of 4 sees more than 4 keys, or more than 50 across.
    assert watched["0/layers/attention_entropy/decoder.0"] < np.log(4 * 50) / 2
    assert watched["0/layers/attention_entropy/encoder.0"] < np.log(7)


def test_norms_go_by_layer_whatever_the_stored_layout():
    config = small_model(encoder_layers=0, decoder_layers=3, d_ff="24/8/24")
    tree = random_parameters(config)
    found = diagnostics.norms("gradient_norm", tree, config)
    for number, group, row in [(1, "layers_1", 0), (2, "layers", 1)]:
        expected = np.linalg.norm(np.concatenate([x[row].ravel() for x in flatten(tree["decoder"][group]).values()]))
        assert found[f"layers/gradient_norm/decoder.{number}"] == pytest.approx(expected, rel=1e-5)


def test_the_first_to_grow_is_named_rather_than_the_largest_or_the_first_to_break():
    history = diagnostics.History()
    for step, values in enumerate([(1, 2, 0), (1, 5, 1), (2, 30, 2), (1e9, 40, 3), (np.nan, 50, np.nan)], 1):
        names = "activations/decoder.0", "largest_score/decoder.5", "gradient_norm/decoder.1"
        history.add(step, {f"layers/{name}": value for name, value in zip(names, values, strict=True)})
    assert history.first_to_grow().endswith("largest attention logit of decoder.5: from 2 to 30 at step 3.")


@pytest.mark.slow
def test_a_diverged_run_names_the_layer_and_leaves_a_plot(tiny, cli, tmp_path):
    config = tiny.override({"train.learning_rate": 1e18, "train.log_layers": True, "model.norm_placement": "pre"})
    told = cli("train", *as_flags(config), f"--workdir={tmp_path}", status=2).err
    assert "First to grow was the" in told and "coder.0" in told and (tmp_path / "layers.png").exists()
    assert all(metrics(tmp_path, f"layers/{quantity}/decoder.0") for quantity in diagnostics.TITLES)
