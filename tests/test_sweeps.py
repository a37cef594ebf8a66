"""Each cell of a sweep is the run that it would be alone, whatever it trains beside."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

import bdqn_jax as bdqn
from bdqn_jax.cli import grids
from bdqn_jax.loops.base import Loop
from bdqn_jax.recent import LastUsed
from bdqn_jax.training import memory, programs
from tests.tasks import TINY, HostTabular, assert_same_run, flags, train


def sweep(grid, env="DeepSea-5", **settings):
    common = {name: value for name, value in TINY.items() if name not in grid}
    return bdqn.sweep(env, grid, progress=False, **common | settings)


def alone(*env, **settings):
    """A run with programs of its own, which have never seen another's numbers."""
    with mock.patch.object(programs, "_recent", LastUsed()):
        return train(*env, **settings)


@pytest.fixture
def compiled(monkeypatch):
    """The loops that have been compiled."""
    loops, compile_ = set(), Loop.compile
    monkeypatch.setattr(Loop, "compile", lambda x, fresh: (loops.add(x), compile_(x, fresh)))
    return loops


@pytest.mark.parametrize(
    ("env", "per_call"), [("DeepSea-5", 0), ("DeepSea-5", 3), (HostTabular, 3)]
)
def test_cells_that_differ_in_numbers_share_a_program(env, per_call, compiled):
    grid = {"learning_rate": [1e-3, 1e-2], "prior_scale": [1, 5]}
    runs = sweep(grid, env, num_seeds=2, seeds_per_call=per_call)
    assert len(compiled) == 1
    assert [run.label for run in runs][1:3] == [
        "learning_rate=0.001 prior_scale=5",
        "learning_rate=0.01 prior_scale=1",
    ]
    for run in runs[1], runs[3]:
        assert_same_run(run, alone(env, num_seeds=2, **run.cell), exactly=not per_call)


def test_evaluation_and_prediction_use_each_cells_own_numbers():
    settings = {"acting": "softmax", "eval_acting": True, "repeat_penalty": 0.1}
    runs = sweep({"temperature": [0.001, 50]}, "Chain-5", **settings)
    assert_same_run(runs[1], alone("Chain-5", temperature=50, **settings))
    assert runs[1].policy().model.recipe.config.temperature == 50


def test_a_setting_need_only_apply_to_some_cells(compiled):
    runs = sweep({"mask": ["ones", "bernoulli"], "mask_prob": [0.5, 0.9]}, label="mine")
    assert [run.label for run in runs][1:3] == [
        "mine mask=ones",
        "mine mask=bernoulli mask_prob=0.5",
    ]
    assert runs[0] is runs[1] and len(compiled) == 2
    assert len(bdqn.compare(runs)["tasks"]) == 3


def test_tasks_named_groups_and_objects_make_a_grid():
    grid = {
        "agent": {"short": {"total_timesteps": 200}, "mine": {"acting": bdqn.exploration.greedy}}
    }
    runs = sweep(grid | {"env_args.shuffle_actions": [True]}, ["Chain-5", "Chain-6"])
    assert [(run.config.env, run.label, run.summary["steps"]) for run in runs][1:3] == [
        ("Chain-5", "mine", 600),
        ("Chain-6", "short", 200),
    ]
    assert runs[1].config.python_objects == ("acting",)
    assert runs[1].config.env_args == (("shuffle_actions", True),)


def test_a_cell_that_diverges_is_named_and_the_others_go_on(tmp_path, bdqn_command):
    grid = {"learning_rate": [1e30, 1e-3]}
    failed, sound = sweep(grid, num_seeds=2, seeds_per_call=3, run_dir=tmp_path)
    assert "diverged" in failed.failure and not failed.summary["finished"]
    assert_same_run(sound, train(num_seeds=2, learning_rate=1e-3), exactly=False)
    result = bdqn.compare(tmp_path)
    assert len(result["tasks"]) == 1 and "learning_rate=1e_30 has failed" in result["notes"][0]
    assert [x["episodes"] for x in bdqn.evaluate(tmp_path, episodes=2)] == [0, 4]
    status, out, err = bdqn_command("resume", tmp_path)
    assert (status, "has failed" in out, "0 are to train" in err) == (0, True, True)


@pytest.mark.parametrize("per_call", [0, 3])
def test_an_interrupted_sweep_in_waves_resumes_exactly(per_call, tmp_path, monkeypatch):
    grid, settings = {"gamma": [0.9, 0.8, 0.7, 0.6]}, {"num_seeds": 2, "seeds_per_call": per_call}
    whole = sweep(grid, **settings)
    monkeypatch.setattr(memory, "seeds_that_fit", lambda loop: 8)
    seen = set()

    def interrupt(report):
        seen.add(report.label)
        if report.step >= 300 and "done" not in seen:
            seen.add("done")
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(bdqn.InterruptedRunError, match="bdqn resume continues it"):
        sweep(grid, run_dir=tmp_path, callback=interrupt, **settings)
    assert seen == {"gamma=0.9", "gamma=0.8", "done"} and len(bdqn.load_sweep(tmp_path)) == 2
    if not per_call:  # A cell is an ordinary run.
        assert_same_run(bdqn.resume(bdqn.load_sweep(tmp_path)[0], progress=False), whole[0])
    with pytest.raises(bdqn.BdqnError, match="already holds a sweep"):
        sweep(grid, run_dir=tmp_path, **settings)
    with pytest.raises(bdqn.BdqnError, match="batch_size was 16"):
        sweep(grid, run_dir=tmp_path, resume=True, batch_size=8, **settings)
    sweep(grid, run_dir=tmp_path, resume=True, **settings)
    for resumed, straight in zip(bdqn.load_sweep(tmp_path), whole, strict=True):
        assert_same_run(resumed, straight, exactly=not per_call)
    longer = bdqn.resume(tmp_path, total_timesteps=700, progress=False)
    assert [run.summary["steps"] for run in longer] == [700] * 4


def test_a_cell_whose_seeds_have_stopped_ends_as_it_would_alone():
    def stop(history):
        return history.config.gamma == 0.5

    short, long = sweep({"gamma": [0.5, 0.9]}, stop=stop)
    assert (short.summary["steps"], long.summary["steps"]) == (200, 600)
    assert_same_run(bdqn.resume(long, total_timesteps=800), train(gamma=0.9, total_timesteps=800))


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ({"lr": [1]}, {}, "Did you mean learning_rate"),
        ({"gamma": 0.9}, {}, "must be a list"),
        ({"gamma": []}, {}, "has no values"),
        ({"gamma": [0.9, 2]}, {}, "at most 1"),
        ({"gamma": [0.9]}, {"gamma": 0.5}, "both in the grid"),
        ({"temperature": [1, 2]}, {}, "would have no effect"),
        ({"gamma": [0.9]}, {"time_limit": 5}, "no time_limit"),
        ({"seed": range(400), "n_step": range(1, 400)}, {}, "the limit is 100,000"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(grid, settings, message, tmp_path):
    with pytest.raises(bdqn.BdqnError, match=message):
        sweep(grid, run_dir=tmp_path / "sweep", **settings)
    assert not any(tmp_path.iterdir())


def test_a_grid_is_typed_with_commas_outside_brackets():
    typed = ["hidden-sizes=[16],[64, 64]", "env_args.goal=(1,2),true,left"]
    expected = {"hidden_sizes": ["[16]", "[64, 64]"], "env_args.goal": [(1, 2), True, "left"]}
    assert grids.parse(typed) == expected


def test_three_commands_lead_to_a_figure_and_a_table(tmp_path, bdqn_command):
    words = flags(TINY | {"hidden_sizes": 8})
    status, out, _ = bdqn_command(
        "sweep", "DeepSea-5", "--grid", "gamma=0.9,0.5", "--run-dir", tmp_path, *words
    )
    assert status == 0 and "gamma=0.5" in out
    assert bdqn_command("plot", tmp_path, "--kind", "heatmap")[1] == f"{tmp_path}/heatmap.png\n"
    assert "gamma=0.9 & $" in bdqn_command("compare", tmp_path, "--format", "latex")[1]
    scores = json.loads(bdqn_command("evaluate", tmp_path, "--episodes", 2, "--json")[1])
    assert [each["label"] for each in scores] == ["gamma=0.9", "gamma=0.5"]
    assert (
        "Give the folder of one of its cells" in bdqn_command("train", "--init-from", tmp_path)[2]
    )


def test_a_sweep_that_is_killed_while_it_saves_resumes_exactly(tmp_path):
    """The kill comes between two cells' checkpoints, so they go on from different steps."""
    script = f"""
import os
from bdqn_jax import storing
from tests.test_sweeps import sweep
calls, write = [], storing.write
storing.write = lambda *x: os.kill(os.getpid(), 9) if len(calls) == 3 else calls.append(write(*x))
sweep({{"gamma": [0.9, 0.5]}}, run_dir={str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [run.summary["steps"] for run in bdqn.load_sweep(tmp_path)] == [400, 200]
    for run in bdqn.resume(tmp_path, progress=False):
        assert_same_run(run, train(**run.cell))
