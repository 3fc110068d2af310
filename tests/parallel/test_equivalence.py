import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.helpers import ROOT, finish, free_port
from tests.parallel.gradients import loss_and_gradients
from transformer_jax.config import UserError
from transformer_jax.model.parameters import flatten
from transformer_jax.parallel.strategies import choose_strategy
from transformer_jax.training.programs import fit_step, fresh_state

MESH = {"parallel__strategy": "mesh", "parallel__fsdp": 2, "parallel__tensor": 2}


@pytest.fixture(scope="module")
def on_one_device():
    return loss_and_gradients(parallel__cpu_devices=1)


def assert_equal_to_rounding(found, expected):
    assert expected["0/tokens"] == 102 and abs(expected["1/tokens"]).max() > 0.01
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-6, rtol=1e-4, err_msg=name, equal_nan=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel__cpu_devices": 2},
        {"parallel__cpu_devices": 4},
        {"parallel__cpu_devices": 1, "train__micro_batch_tokens": 50},
        MESH | {"model__scan_layers": True, "model__remat": True},
    ],
    ids=["pmap on 2", "pmap on 4", "accumulated", "2x2 mesh"],
)
def test_the_split_changes_neither_loss_nor_gradient(settings, on_one_device):
    assert_equal_to_rounding(loss_and_gradients(**settings), on_one_device)


@pytest.mark.slow
def test_two_hosts_of_two_devices_change_neither(on_one_device, tmp_path):
    command, port = [sys.executable, "-m", "tests.parallel.gradients"], free_port()
    hosts = [
        subprocess.Popen([*command, f"127.0.0.1:{port}", n, tmp_path / n], cwd=ROOT, stderr=subprocess.PIPE)
        for n in "01"
    ]
    try:
        for host in hosts:
            finish(host)
    finally:
        hosts[1].kill()
    for name in ["0-pmap", "1-pmap", "0-mesh", "1-mesh"]:
        assert_equal_to_rounding(np.load(tmp_path / f"{name}.npz"), on_one_device)


def test_a_mesh_makes_matrices_and_their_moments_in_shards(tiny):
    config = tiny.override({name.replace("__", "."): value for name, value in MESH.items()}).sized()
    strategy = choose_strategy(config, jax.devices())
    state = flatten(fresh_state(config, fit_step(config, strategy), strategy))
    matrices = [array for name, array in state.items() if name.endswith(("kernel", "tokens"))]
    assert len(matrices) == 3 * 17 and all(x.addressable_data(0).size * 4 == x.size for x in matrices)


def test_a_mesh_that_does_not_divide_is_refused(tiny):
    with pytest.raises(UserError, match=r"parallel\.tensor=4 does not divide model\.num_heads"):
        choose_strategy(tiny.override({"parallel.strategy": "mesh", "parallel.tensor": 4}), jax.devices())
    grouped = tiny.override({"parallel.strategy": "mesh", "parallel.tensor": 2, "model.num_kv_heads": 1})
    with pytest.raises(UserError, match=r"parallel\.tensor=2 does not divide model\.num_kv_heads \(1\)"):
        choose_strategy(grouped, jax.devices())
