import pytest

from transformer_jax.config import ParallelConfig, UserError
from transformer_jax.studies.run.hardware import Machine, default_jobs, shares

ONE, SHARDED = ParallelConfig(), ParallelConfig(strategy="mesh", fsdp=2)


def test_cores_are_shared_out_equally():
    machine = Machine([0, 1, 4, 5, 6])
    assert (default_jobs(machine, ONE), default_jobs(machine, ParallelConfig(cpu_devices=2))) == (5, 2)
    assert default_jobs(machine._replace(memory=16e9), ONE, 65_000_000) == 2
    assert [share.cores for share in shares(machine, 2, ONE)] == [[0, 1], [4, 5]]
    assert [share.cores for share in shares(Machine([0, 1]), 3, ONE)] == [[0], [1], [0]]


def test_each_run_sees_only_its_own_chips(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    gpus, tpus = Machine([0, 1], "gpu", 4), Machine([0, 1], "tpu", 4)
    assert (default_jobs(gpus, ONE), default_jobs(gpus, SHARDED)) == (4, 2)
    assert [share.environment for share in shares(gpus, 2, SHARDED)] == [
        {"CUDA_VISIBLE_DEVICES": x} for x in ("4,5", "6,7")
    ]
    assert shares(gpus, 8, ONE)[4].environment == {
        "CUDA_VISIBLE_DEVICES": "4",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    assert [share.environment["TPU_VISIBLE_CHIPS"] for share in shares(tpus, 4, ONE)] == list("0123")
    with pytest.raises(UserError, match="cannot be shared"):
        shares(tpus, 5, ONE)
