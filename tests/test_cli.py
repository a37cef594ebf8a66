import json
import subprocess
import sys

import imageio.v2 as imageio
import jax
import numpy as np
import pytest

import bdqn_jax as bdqn
from bdqn_jax.benchmarks import limits, measure
from bdqn_jax.benchmarks.noise import Noise
from bdqn_jax.benchmarks.workloads import WORKLOADS
from tests.tasks import TINY, flags, found, train


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_imports_no_jax():
    script = (
        "import sys, bdqn_jax.cli.parser as p; p.parse(['train']); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", ["train", "resume", "evaluate", "plot", "compare", "bench"])
def test_each_command_has_help(command, bdqn_command):
    status, out, _ = bdqn_command(command, "--help")
    assert status == 0 and out.startswith(f"usage: bdqn {command}")


@pytest.mark.core
def test_train_resume_evaluate_plot_and_compare(bdqn_command, tmp_path):
    status, out, err = bdqn_command("train", "CartPole-v1", *flags(TINY), "--num-seeds", "2")
    (run,) = (tmp_path / "runs").iterdir()
    assert status == 0 and str(run) in out
    assert "(envpool)" in err and "preset classic" in err and "steps/s" in err

    assert bdqn_command("train", "--config", run / "config.toml", "--run-dir", "again")[0] == 0
    assert (run / "episodes.csv").read_bytes() == (tmp_path / "again/episodes.csv").read_bytes()
    assert bdqn_command("resume", run, "--total-timesteps", "1e3")[0] == 0

    out = bdqn_command(
        "evaluate", run, "--episodes", 3, "--per-head", "--json", "--video", "v.mp4"
    )[1]
    scores = json.loads(out)
    votes = [seed["policies"]["vote"]["returns"] for seed in scores["seeds"]]
    assert (scores["episodes"], scores["mean_return"]) == (6, np.mean(votes))
    assert len(scores["seeds"][0]["policies"]) == 4
    assert imageio.get_reader("v.mp4").count_frames() == votes[0][0]

    assert bdqn_command("plot", run, "--output", "figure.png")[0] == 0
    assert imageio.imread("figure.png").std() > 0
    assert json.loads(bdqn_command("compare", run, "--json")[1])["tasks"][0]["step"] == 1_000


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train CartPol-v1", "Did you mean CartPole-v1"),
        ("train deepsea-30", "Did you mean DeepSea-30"),
        ("train Pendulum-v1", "continuous"),
        ("train", "Name an environment"),
        ("train Chain-9 --gamma 1.5", "gamma must be at most 1"),
        ("train Chain-9 --num-head 3", "Did you mean --num-heads"),
        ("train Chain-9 --preset atary", "Did you mean atari"),
        ("train Chain-9 --buffer-size 1e9 --num-seeds 1000", "GB of memory"),
        ("train Chain-9 --num-seeds 1e9", "GB of memory"),
        ("train Chain-9 --env-args feature=x", "It takes features"),
        ("train Chain-9 --config absent.toml", "No such file"),
        ("train Chain-9 --resume", "--run-dir"),
        ("train Chain-9 --run-dir s3://bucket/run", "is a URL"),
        ("train Chain-9 --num-processes 2", "together"),
        ("train FrozenLake-v1 --env-args map_name=8x8", "--backend gymnasium"),
        ("train nowhere:Task-v0", "No module named 'nowhere'"),
        ("resume absent", "holds no run"),
        ("evaluate .", "holds no run"),
        ("bench update-atary", "Did you mean update-atari"),
    ],
)
def test_bad_input_gets_one_clear_line_and_leaves_nothing(words, message, bdqn_command, tmp_path):
    status, out, err = bdqn_command(*words.split())
    assert status != 0 and out == ""
    assert message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_bench_reports_each_figure_and_writes_a_trace(bdqn_command, tmp_path):
    words = "bench update-mlp cartpole-envpool --seconds 0.1 --json --trace profile"
    learner, training = json.loads(bdqn_command(*words.split())[1])["results"]
    assert training["steps_per_second"] == pytest.approx(4 * training["updates_per_second"])
    figures = {"compile_seconds", "peak_memory_mb", "arithmetic_share", "bandwidth_share"}
    assert figures <= learner.keys()
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))


def test_an_updates_least_traffic_does_not_grow_with_the_states():
    small, large = (limits.update_cost(found(f"DeepSea-{n}")[1])[1] for n in (20, 100))
    assert small == pytest.approx(large, rel=0.01)


def test_a_plain_bench_is_a_whole_report(bdqn_command, monkeypatch):
    monkeypatch.setattr(measure, "DEFAULT", ["update-mlp"])
    out = bdqn_command("bench", "--seconds", 0.1, "--num-heads", 1)[1]
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert {f"jax {jax.__version__}", "--num_heads 1"} <= lines and "update-mlp" in out
    assert "resumes_exactly True" in lines or jax.default_backend() != "cpu"


@pytest.mark.parametrize("name", [k for k, v in WORKLOADS.items() if "backend" not in v.settings])
def test_a_workloads_settings_all_take_effect(name):
    env, settings, *sizes = WORKLOADS[name]
    assert bdqn.resolve_config(env or Noise(*sizes), **settings).num_envs


def test_a_policy_checks_its_input_and_its_file(tmp_path):
    policy = (run := train("CartPole-v1")).policy()
    with pytest.raises(bdqn.BdqnError, match="Unexpected argument 'num_episodes'"):
        bdqn.evaluate(run, num_episodes=5)
    batch = np.random.default_rng(0).normal(size=(5, 4))
    assert policy.predict(batch).tolist() == [policy.predict(obs) for obs in batch]
    assert policy.q_values(batch).shape == (5, 3, 2)
    for obs, message in [
        (np.zeros(3), "shape"),
        ([np.nan] * 4, "not finite"),
        ((batch[0], {}), "reset"),
    ]:
        with pytest.raises(bdqn.BdqnError, match=message):
            policy.predict(obs)
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(bdqn.BdqnError, match="damaged"):
        bdqn.load_policy(tmp_path / "cut.npz")
