"""Two real processes on 127.0.0.1, with two devices each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest

import bdqn_jax as bdqn
from bdqn_jax.parallel import hosts
from bdqn_jax.runs.checkpoints import Checkpoints
from tests.tasks import TINY, assert_same_weights, flags, on_cpus, train

SETTINGS = TINY | {"num_envs": 4}
PATIENCE = 240


@contextlib.contextmanager
def pair(*words, folders=(None, None)):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                *words,
                "--coordinator",
                address,
                "--num-processes=2",
                f"--process-id={n}",
            ],
            env=on_cpus(2) | {"PYTHONPATH": os.getcwd()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=folder,
        )
        for n, folder in enumerate(folders)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def command(*words, **options):
    return pair("-m", "bdqn_jax", *words, **options)


def outcomes(processes):
    return [(*process.communicate(timeout=PATIENCE), process.returncode) for process in processes]


def await_checkpoint(path, beyond, processes):
    while all(process.poll() is None for process in processes):
        steps = [int(each.name) for each in Checkpoints(path).newest_first()]
        if steps and steps[0] > beyond:
            return steps[0]
        time.sleep(0.02)
    raise AssertionError(outcomes(processes))


def test_a_run_survives_sigterm_to_one_process_and_then_its_death(tmp_path):
    endless = flags(SETTINGS | {"total_timesteps": 10**9})
    with command("train", "CartPole-v1", *endless, "--run-dir", tmp_path) as processes:
        await_checkpoint(tmp_path, 0, processes)
        processes[1].terminate()
        results = outcomes(processes)
    stopped = bdqn.load_run(tmp_path).summary["steps"]
    for _, err, status in results:
        assert f"SIGTERM at step {stopped:,}" in err and status == 128 + signal.SIGTERM

    with command("resume", tmp_path) as processes:
        await_checkpoint(tmp_path, stopped, processes)
        processes[1].kill()
        _, err, status = outcomes(processes)[0]
    assert status != 0 and ("Lost contact" in err or "heartbeat" in err)
    total = int(Checkpoints(tmp_path).newest_first()[0].name) + 400
    with pytest.raises(bdqn.BdqnError, match="laid out for 4 device"):
        bdqn.resume(tmp_path)

    with command("resume", tmp_path, f"--total-timesteps={total}") as processes:
        (first, _, status), (second, _, other_status) = outcomes(processes)
    assert (status, other_status) == (0, 0) and "Saved in" in first and "Saved in" not in second
    run = bdqn.load_run(tmp_path)
    assert run.episodes["episode"].tolist() == list(range(1, len(run.episodes) + 1))
    assert run.episodes["length"].sum() > total / 2  # More than one process's share.
    assert run.policy().predict(np.zeros(4)) in (0, 1)


def test_from_python_processes_hold_the_same_parameters_and_fail_together(tmp_path):
    with pair("-m", "tests.devices.member", folders=[tmp_path] * 2) as processes:
        (first, err, status), (second, _, other_status) = outcomes(processes)
    assert (status, other_status) == (0, 0), err
    assert "Process 1 failed: The environment" in first and "raised ZeroDivisionError" in second
    assert "Process 1 failed: Cannot write here" in first and "Cannot write here" in second
    assert not any(tmp_path.glob("failing/checkpoints/*/checkpoint.json"))
    assert "Process 1 cannot see" in first and "Process 1 cannot see" in second
    shards = [np.load(tmp_path / f"kernels-{n}.npy") for n in (0, 1)]
    assert len(np.unique(np.concatenate(shards), axis=0)) == 1
    alone = train(seed=3, total_timesteps=240)
    assert_same_weights(bdqn.load_policy(tmp_path / "seeds", 3), alone.policy())


def test_only_the_distributed_flag_lets_jax_look_for_a_cluster(monkeypatch, bdqn_command):
    initialize = mock.create_autospec(jax.distributed.initialize)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    bdqn_command("resume", "absent")
    initialize.assert_not_called()
    bdqn_command("resume", "absent", "--distributed")
    assert initialize.call_args.kwargs["cluster_detection_method"] is None
    hosts.connect("127.0.0.1:1234", 2, 0)
    assert initialize.call_args.kwargs["cluster_detection_method"] == "deactivate"
    assert initialize.call_args.kwargs["coordinator_bind_address"] == "127.0.0.1:1234"
    words = "resume absent --distributed --bind-address 127.0.0.1:99 --local-device-ids 2 3"
    bdqn_command(*words.split())
    chosen = initialize.call_args.kwargs
    assert (chosen["coordinator_bind_address"], chosen["local_device_ids"]) == (
        "127.0.0.1:99",
        [2, 3],
    )
