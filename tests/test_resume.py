import errno
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import filelock
import flax.linen as nn
import gymnasium
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bdqn_jax as bdqn
from bdqn_jax.errors import file_errors
from bdqn_jax.runs import checkpoints, directory, lock, states
from bdqn_jax.settings import recipe
from tests.tasks import TINY, HostTabular, Sampled, assert_same_weights, flags, train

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


def test_a_short_run_allocates_little_replay_and_grows_into_a_longer_one(tmp_path, monkeypatch):
    def frames(path):
        record = next(checkpoints.Checkpoints(path).records())
        return record["shapes"]["0.agent.replay.storage.frames"][1]

    large = {"buffer_size": 5_000, "sampler": "prioritized", "importance_steps": 600, "n_step": 3}
    train(run_dir=tmp_path / "long", **large)
    monkeypatch.setattr(recipe, "SMALL_REPLAYS", [512])
    train(run_dir=tmp_path / "short", total_timesteps=200, **large)
    assert frames(tmp_path / "short") < 1_100 < frames(tmp_path / "long")
    with pytest.raises(bdqn.BdqnError, match="already"):  # Its replay would not fit.
        bdqn.resume(tmp_path / "long", total_timesteps=200)
    bdqn.resume(tmp_path / "short", total_timesteps=600, progress=False)
    assert frames(tmp_path / "short") > 10_000
    assert_same_run(tmp_path / "short", tmp_path / "long")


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
    final = bdqn.load_run(tmp_path).evaluations[-2:]
    run, longer = bdqn.resume(tmp_path, total_timesteps=600, progress=False), bdqn.load_run(whole)
    np.testing.assert_array_equal(run.episodes, longer.episodes)
    assert_same_weights(run.policy(1), longer.policy(1))
    np.testing.assert_array_equal(run.evaluations, np.insert(longer.evaluations, 2, final))


def test_an_extension_keeps_a_best_policy_from_the_final_evaluation(tmp_path):
    def env():
        return gymnasium.wrappers.TransformReward(HostTabular(), lambda reward: pay)

    pay = 1
    final = train(env, run_dir=tmp_path, total_timesteps=100).policy()
    pay = 0
    bdqn.resume(tmp_path, env=env, total_timesteps=200, progress=False)
    assert_same_weights(bdqn.load_policy(tmp_path, best=True), final)


def test_large_arrays_are_saved_in_pieces_and_come_back_whole(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(states, "PIECE_BYTES", 1_100)
    train(run_dir=tmp_path, num_seeds=2, total_timesteps=200)
    with zipfile.ZipFile(tmp_path / "checkpoints/200/state-0.zip") as file:
        assert (
            sum(name.startswith("0.agent.replay.storage.records.mask") for name in file.namelist())
            == 3
        )
    bdqn.resume(tmp_path, total_timesteps=600, progress=False)
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("period", [200, 0])
def test_a_time_limit_pauses_a_run(period, tmp_path):
    first = train(run_dir=tmp_path, time_limit=1e-9, checkpoint_every=period).summary
    second = bdqn.resume(tmp_path, progress=False).summary
    assert not first["finished"]
    assert 40 < first["steps"] < second["steps"] < 600
    train(run_dir=tmp_path, time_limit=0, checkpoint_every=period, resume=True)
    assert saved_steps(tmp_path)[0] == 600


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


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("state-0.zip", lambda data: data[:-9]),
        ("state-0.zip", flip_a_bit),
        ("policies/seed-1-best.npz", flip_a_bit),
        (
            "checkpoint.json",
            lambda data: data.replace(b'"tally": 1', b'"tally": 2').replace(b": 600", b": 602"),
        ),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(copy, whole, name, harm, capsys):
    file = copy / "checkpoints/600" / name
    file.write_bytes(harm(file.read_bytes()))
    longer = bdqn.resume(copy, total_timesteps=602).episodes
    message = capsys.readouterr().err
    assert re.search("600.* is damaged", message) and "Resuming from step 400" in message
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
    write = states.write

    def fill_up(path, state):
        write(path, state)
        if saved_steps(tmp_path):
            with file_errors(f"write {path}"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(states, "write", fill_up)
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


def is_saving(path):
    return bool({*os.listdir(path / "checkpoints")} - {*map(str, saved_steps(path))})


def test_sigkills_at_random_moments_end_in_the_uninterrupted_result(tmp_path):
    settings = TINY | {"total_timesteps": 10**9}  # So that it cannot finish before a kill.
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
            while kill % 2 and not is_saving(killed) and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        reached = int(log.read_text().split("\n")[-2].split(",")[2])
        assert reached - saved_steps(killed)[0] <= settings["checkpoint_every"]
    length = {"total_timesteps": saved_steps(killed)[0] + 400}
    bdqn.resume(killed, progress=False, **length)
    assert_same_run(killed, train(run_dir=tmp_path / "whole", **length).path)


def as_a_spreadsheet_saves(text):
    rows = [
        [f'"{cell}"' if cell[0] > "9" else f"{float(cell):.15g}" for cell in line.split(",")]
        for line in text.split()
    ]
    return "\ufeff" + "\r\n".join(map(",".join, rows))


@pytest.mark.parametrize(
    "resave", [lambda text: text.replace("\n", "\r\n"), as_a_spreadsheet_saves]
)
def test_logs_that_were_saved_again_resume_like_clean_ones(resave, whole, tmp_path):
    train(run_dir=tmp_path, num_seeds=2, total_timesteps=400)
    for name in LOGS:
        (tmp_path / name).write_bytes(resave((tmp_path / name).read_text()).encode())
    run, clean = bdqn.resume(tmp_path, total_timesteps=600, progress=False), bdqn.load_run(whole)
    for each in (run, bdqn.load_run(tmp_path)):
        np.testing.assert_allclose(each.episodes.tolist(), clean.episodes.tolist(), rtol=1e-12)
    assert_same_weights(run.policy(), clean.policy())


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("episodes.csv", lambda text: text[:600], "cut short"),
        ("values.csv", lambda text: text[:200], "cut short"),
        ("evaluations.csv", lambda text: text.replace("vote", "head-0", 1), "other values"),
        ("episodes.csv", lambda text: text.replace(",5,", ",6,", 1), "other values"),
        ("config.toml", lambda text: text.replace("gamma = 0.99", "gamma = 0.5"), "gamma was 0.99"),
    ],
)
def test_a_file_that_was_cut_or_edited_is_neither_scored_nor_resumed(copy, name, harm, message):
    (copy / name).write_text(changed := harm((copy / name).read_text()))
    for use in (bdqn.compare, bdqn.plot, lambda path: bdqn.resume(path, total_timesteps=800)):
        with pytest.raises(bdqn.BdqnError, match=f"{name}.*{message}"):
            use(copy)
    assert (copy / name).read_text() == changed


def test_a_label_may_be_edited(copy):
    text = (copy / "config.toml").read_text()
    (copy / "config.toml").write_text(text.replace('label = ""', 'label = "mine"'))
    assert bdqn.load_run(copy).label == "mine"


@pytest.mark.parametrize("name", ["summary.json", "run.json", "config.toml"])
def test_a_lost_file_hides_no_checkpoint(name, whole, tmp_path):
    train(run_dir=tmp_path, num_seeds=2, total_timesteps=400)
    (tmp_path / name).unlink()
    assert bdqn.load_run(tmp_path).summary["steps"] == 400
    bdqn.resume(tmp_path, total_timesteps=600, progress=False)
    assert_same_run(tmp_path, whole)
    assert (tmp_path / name).exists()


def test_an_open_tensorboard_follows_a_resumed_run(copy):
    board = EventAccumulator(str(copy / "tensorboard/seed-0")).Reload()
    shutil.rmtree(copy / "checkpoints/600")
    bdqn.resume(copy, total_timesteps=800, progress=False)
    steps = [event.step for event in board.Reload().Scalars("eval/episodic_return")]
    assert steps == [200, 400, 600, 800]


def test_no_folder_is_renamed(whole, tmp_path, monkeypatch):
    """A mounted bucket without a hierarchical namespace cannot."""

    def files_only(source, target, rename=os.replace, **options):
        if Path(source).is_dir():
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        rename(source, target, **options)

    monkeypatch.setattr(os, "rename", files_only)
    monkeypatch.setattr(os, "replace", files_only)
    train(run_dir=tmp_path, num_seeds=2, total_timesteps=400)
    (tmp_path / "checkpoints/400/state-0.zip").write_bytes(b"")
    bdqn.resume(tmp_path, total_timesteps=600, progress=False)
    assert_same_run(tmp_path, whole)
    assert (tmp_path / "checkpoints/damaged-400/checkpoint.json").exists()


def test_without_file_locks_a_lease_keeps_others_out_and_ends_with_its_process(
    tmp_path, monkeypatch
):
    def unsupported(*arguments, **options):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(filelock.FileLock, "_acquire", unsupported)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    with lock.held(tmp_path):
        marker = (tmp_path / ".lease").read_text()
        with pytest.raises(bdqn.BdqnError, match="in use"), lock.held(tmp_path):
            pass
    (tmp_path / ".lease").write_text(marker.replace(os.uname().nodename, "another-host"))
    with lock.held(tmp_path):
        assert "another-host" not in (tmp_path / ".lease").read_text()


def test_a_full_disk_gets_one_line(tmp_path):
    """A limit on the size of files makes the system itself refuse the checkpoint."""
    script = "import resource, sys; from bdqn_jax.cli import main; "
    script += "resource.setrlimit(resource.RLIMIT_FSIZE, (12_000,) * 2); sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        script,
        "train",
        "DeepSea-5",
        *flags(TINY),
        "--run-dir",
        tmp_path,
    ]
    uncached = os.environ | {
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    done = subprocess.run(command, capture_output=True, text=True, env=uncached)
    lines = [line for line in done.stderr.splitlines() if "steps/s" not in line]  # No progress.
    assert done.returncode == 1 and lines[1].startswith("bdqn: Cannot write")
    assert len(lines) == 2 and not any(tmp_path.glob("checkpoints/*"))
