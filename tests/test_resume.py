import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import flax.linen as nn
import gymnasium
import numpy as np
import pytest

import bdqn_jax as bdqn
from bdqn_jax.runs import checkpoints, directory
from tests.tasks import TINY, Sampled, assert_same_weights, flags, train

KILLS = int(os.environ.get("BDQN_KILLS", "3"))
LOGS = ("episodes.csv", "evaluations.csv", "values.csv")


def assert_same_run(first, second):
    for name in LOGS:
        assert (first / name).read_bytes() == (second / name).read_bytes()
    first, second = bdqn.load_run(first), bdqn.load_run(second)
    for seed in first.config.seeds:
        np.testing.assert_array_equal(first.visits[seed], second.visits[seed])
        for best in (False, True):
            assert_same_weights(first.policy(seed, best=best), second.policy(seed, best=best))


def signal_at(step, number=signal.SIGTERM):
    return lambda report: report.step == step and os.kill(os.getpid(), number)


def saved_steps(path):
    return [int(each.name) for each in checkpoints.Checkpoints(path).newest_first()]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(run_dir=tmp_path_factory.mktemp("whole"), num_seeds=2).path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.mark.core
def test_a_signalled_moved_and_resumed_run_equals_an_uninterrupted_one(whole, tmp_path):
    with pytest.raises(bdqn.InterruptedRunError, match="SIGTERM at step 300") as caught:
        train(run_dir=tmp_path / "a", num_seeds=2, callback=signal_at(300))
    assert not caught.value.run.summary["finished"]
    moved = (tmp_path / "a").rename(tmp_path / "déjà vu [1]")
    bdqn.resume(moved, progress=False)
    assert_same_run(moved, whole)
    assert saved_steps(moved) == [600, 400]


def test_a_signal_cuts_an_evaluation_short_and_resuming_repeats_it(tmp_path):
    def env():  # The 130th step of an environment falls in the first evaluation, at step 200.
        return Sampled(gymnasium.spaces.Box(0, 1, (2,)), length=None, fault=fault)

    def fault(obs, reward):
        os.kill(os.getpid(), signal.SIGTERM)
        return obs, reward

    with pytest.raises(bdqn.InterruptedRunError, match="at step 200") as caught:
        train(env, run_dir=tmp_path, eval_max_steps=500)
    assert len(caught.value.run.evaluations) == 0
    fault = None  # noqa: F811
    run = bdqn.resume(tmp_path, env=env, progress=False)
    assert run.evaluations[["step", "length"]].tolist() == [(200, 500), (400, 500), (600, 500)]


def test_a_run_extended_from_mid_episode_equals_a_longer_one(whole, tmp_path):
    train(run_dir=tmp_path, num_seeds=2, total_timesteps=334)
    bdqn.resume(tmp_path, total_timesteps=600, progress=False)
    assert_same_run(tmp_path, whole)


def test_large_arrays_are_saved_in_pieces_and_come_back_whole(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE_BYTES", 2_500)
    train(run_dir=tmp_path, num_seeds=2, total_timesteps=200)
    assert len(list(tmp_path.glob("checkpoints/200/0.actor.replay.transitions.mask.*"))) == 2
    bdqn.resume(tmp_path, total_timesteps=600, progress=False)
    assert_same_run(tmp_path, whole)


def test_a_time_limit_pauses_a_run(tmp_path):
    first = train(run_dir=tmp_path, time_limit=1e-9).summary
    second = bdqn.resume(tmp_path, progress=False).summary
    assert not first["finished"]
    assert 40 < first["steps"] < second["steps"] < 600


def test_host_episodes_restart_and_the_rest_carries_on(tmp_path):
    def env():
        return Sampled(gymnasium.spaces.Box(0, 1, (2,)), length=7)

    before = train(env, run_dir=tmp_path, total_timesteps=200, frame_stack=2).episodes
    with pytest.raises(bdqn.BdqnError, match="pass env= again"):
        bdqn.resume(tmp_path)
    run = bdqn.resume(tmp_path, env=env, total_timesteps=400, progress=False)
    np.testing.assert_array_equal(run.episodes[: len(before)], before)
    assert run.episodes["episode"].tolist() == list(range(1, 57))
    assert set(run.episodes["length"]) == {7}
    assert run.episodes["step"][len(before)] == 214


def test_train_with_resume_leaves_a_finished_run_and_refuses_changes(copy, whole):
    train(run_dir=copy, num_seeds=2, resume=True)
    with pytest.raises(bdqn.BdqnError, match=r"gamma was 0\.\d+, now 0\.5"):
        train(run_dir=copy, num_seeds=2, resume=True, gamma=0.5)
    with pytest.raises(bdqn.BdqnError, match="already holds a run"):
        train(run_dir=copy, num_seeds=2)
    with pytest.raises(bdqn.BdqnError, match="600 steps already"):
        bdqn.resume(copy, total_timesteps=300)
    for name in (*LOGS, "summary.json", "config.toml"):
        assert (copy / name).read_bytes() == (whole / name).read_bytes()


def test_a_second_writer_and_a_folder_of_other_files_are_refused(tmp_path):
    with directory.Directory(tmp_path).locked(False), pytest.raises(bdqn.BdqnError, match="in use"):
        train(run_dir=tmp_path, resume=True)
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(bdqn.BdqnError, match="holds other files"):
        train(run_dir=tmp_path, resume=True)


@pytest.mark.parametrize("harm", [lambda data: data[:-9], lambda data: bytes(len(data))])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(copy, whole, harm, capsys):
    for file in (copy / "checkpoints/600/state").rglob("d/*"):
        file.write_bytes(harm(file.read_bytes()))
    longer = bdqn.resume(copy, total_timesteps=602).episodes
    message = capsys.readouterr().err
    assert "600 is damaged" in message and "Resuming from step 400" in message
    np.testing.assert_array_equal(longer, bdqn.load_run(whole).episodes)


def test_results_without_a_sound_checkpoint_are_never_overwritten(copy, whole):
    for step in (400, 600):
        (copy / f"checkpoints/{step}/checkpoint.json").write_text("{")
    with pytest.raises(bdqn.BdqnError, match="No older checkpoint"):
        bdqn.resume(copy, total_timesteps=800)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(bdqn.BdqnError, match="results but no checkpoint"):
        bdqn.resume(copy, total_timesteps=800)
    assert_same_run(copy, whole)


def test_a_disk_that_fills_leaves_the_last_checkpoint_usable(whole, tmp_path, monkeypatch):
    write = checkpoints._write_state

    def fill_up(path, state):
        write(path, state)
        if saved_steps(tmp_path):
            raise ValueError(f"RESOURCE_EXHAUSTED: {os.strerror(errno.ENOSPC)}")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_write_state", fill_up)
        with pytest.raises(bdqn.BdqnError, match=r"No space left on device\. Free some space"):
            train(run_dir=tmp_path, num_seeds=2)
    assert os.listdir(tmp_path / "checkpoints") == ["200"]
    bdqn.resume(tmp_path, progress=False)
    assert_same_run(tmp_path, whole)


def test_too_little_disk_is_refused_at_the_start(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(bdqn.BdqnError, match="Checkpoints may need"):
        train(run_dir=tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda obs, reward: 1 / 0, "raised ZeroDivisionError"),
        (lambda obs, reward: (obs, np.nan), "NaN or infinite reward"),
        (lambda obs, reward: (obs * np.nan, reward), "NaN or infinite observation"),
        (lambda obs, reward: (obs, 1e30), "loss diverged"),
    ],
)
def test_a_fault_is_named_and_the_last_checkpoint_stays_usable(fault, message, tmp_path):
    def env():
        return Sampled(gymnasium.spaces.Box(0, 1, (2,)), fault=fault)

    with pytest.raises(bdqn.BdqnError, match=message):
        train(env, run_dir=tmp_path)
    assert saved_steps(tmp_path) == [200]
    fault = None
    assert bdqn.resume(tmp_path, env=env, progress=False).summary["finished"]


def test_python_objects_must_be_passed_again_and_be_the_same(tmp_path):
    right, wrong = (nn.Sequential([nn.Dense(4), f]) for f in (nn.tanh, nn.relu))
    run = train(run_dir=tmp_path, torso=right, total_timesteps=200)
    for reopen in (bdqn.load_policy, lambda *a, **k: bdqn.resume(*a, total_timesteps=202, **k)):
        with pytest.raises(bdqn.BdqnError, match="pass torso= again"):
            reopen(tmp_path)
        with pytest.raises(bdqn.BdqnError, match="other Q-values"):
            reopen(tmp_path, torso=wrong)
        with pytest.raises(bdqn.BdqnError, match="in the file, but"):
            reopen(tmp_path, torso=nn.Dense(5))
    assert_same_weights(bdqn.load_policy(tmp_path, torso=right), run.policy())
    assert bdqn.resume(tmp_path, total_timesteps=202, torso=right).summary["steps"] == 202


def test_sigkills_at_random_moments_end_in_the_uninterrupted_result(tmp_path):
    settings = TINY | {"total_timesteps": 600 * (KILLS + 1)}
    killed, rng = tmp_path / "killed", random.Random(0)
    command = [sys.executable, "-m", "bdqn_jax", "train", "DeepSea-5", *flags(settings)]
    command += ["--run-dir", killed, "--resume"]
    log = killed / "episodes.csv"
    for kill in range(KILLS):
        before = saved_steps(killed)[:1]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            # Wait for progress, so that the kill is not spent on Python's imports.
            while saved_steps(killed)[:1] == before and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.15))
            while (
                kill % 2
                and not (killed / "checkpoints/partial/").exists()
                and process.poll() is None
            ):
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        reached = int(log.read_text().split("\n")[-2].split(",")[2])
        assert reached - saved_steps(killed)[0] <= settings["checkpoint_every"]
    bdqn.resume(killed, progress=False)
    assert_same_run(killed, train(run_dir=tmp_path / "whole", **settings).path)
