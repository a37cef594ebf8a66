import runpy
import sys

import numpy as np
import pytest
import scipy.stats

import bdqn_jax as bdqn
from experiments import bandits, stochastic_chain
from experiments.study import Study
from experiments.untuned import bsuite
from tests.tasks import TINY

NAMES = "atari bandits chain critique masks overestimation regression speed stochastic_chain"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("name", [*NAMES.split(), "untuned", "workflow", "time_to_score"])
def test_a_quick_study_writes_its_numbers_and_its_figure(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(tmp_path)])
    runpy.run_module(f"experiments.{name}", run_name="__main__")
    assert len((tmp_path / f"{name}-quick.csv").read_text().splitlines()) > 1
    assert (tmp_path / f"{name}-quick.png").read_bytes().startswith(b"\x89PNG")
    assert "| --- |" in capsys.readouterr().out


def test_an_interrupted_study_repeats_no_finished_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["study", "--output", str(tmp_path)])
    calls = []

    def trial(n):
        calls.append(n)
        if calls == [1, 2]:
            raise KeyboardInterrupt
        return [{"square": n * n}]

    with pytest.raises(KeyboardInterrupt):
        Study("study", "").run(trial, [{"n": 1}, {"n": 2}])
    rows = Study("study", "").run(trial, [{"n": 1}, {"n": 2}])
    assert (calls, rows) == ([1, 2, 2], [{"n": 1, "square": 1}, {"n": 2, "square": 4}])


def test_a_study_reports_no_cell_that_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["study", "--output", str(tmp_path)])
    with pytest.raises(bdqn.BdqnError, match="diverged"):
        Study("study", "").sweep("DeepSea-5", {"learning_rate": [1e30]}, **TINY)


def test_posteriors_equal_bayes_rule_by_scipy():
    grid, belief = np.linspace(0, 1, 2_001), (1, 1)
    for reward in (rewards := [1, 0, 1, 1]):
        belief = bandits.beta_update(*belief, reward)
    density = scipy.stats.bernoulli.pmf(np.c_[rewards], grid).prod(axis=0)
    expected = density / np.trapezoid(density, grid)
    np.testing.assert_allclose(scipy.stats.beta.pdf(grid, *belief), expected, atol=1e-4)

    grid, belief = np.linspace(-8, 8, 2_001), (0, 1)
    for reward in (rewards := [2.0, -0.5, 3.0]):
        belief = bandits.gaussian_update(*belief, reward, noise=4)
    density = scipy.stats.norm.pdf(grid) * scipy.stats.norm.pdf(np.c_[rewards], grid, 2).prod(
        axis=0
    )
    found = scipy.stats.norm.pdf(grid, belief[0], belief[1] ** 0.5)
    np.testing.assert_allclose(found, density / np.trapezoid(density, grid), atol=1e-6)


def test_the_gaps_of_a_random_walk_add_up_to_its_regret():
    chain = stochastic_chain
    occupancy, earned, gaps = np.eye(chain.STATES)[0], 0, 0
    for time in range(chain.HORIZON):
        earned += occupancy @ chain.REWARDS.mean(axis=1)
        gaps += occupancy @ chain.GAPS[time].mean(axis=1)
        occupancy = occupancy @ chain.TRANSITIONS.mean(axis=1)
    best = chain.plan(chain.TRANSITIONS, chain.REWARDS)[0, 0].max()
    assert gaps == pytest.approx(best - earned)
    assert chain.GAPS[-1, -1].tolist() == [1, 0]


def test_bsuites_scores_on_hand_worked_values():
    cases = [
        (100, 89, False),
        (100, 90, False),
        (110, 0, False),
        (90, 0, True),
        (120, 95, True),
        (120, 96, True),
    ]
    assert [bsuite.counts_as_solved(*case) for case in cases] == [1, 0, 0, 0, 1, 0]

    def score(experiment, column, values, **setting):
        return bsuite.setting_score(experiment, setting, [{column: value} for value in values])

    found = [
        score("bandit_noise", "total_regret", [0.2, 0]),
        score("catch_scale", "total_regret", [2, 0, 0, 0, 0]),
        score("cartpole", "raw_return", [99, 501]),
        score("cartpole_swingup", "raw_return", [0, 280]),
        score("cartpole_swingup", "raw_return", [-300, 101]),
        score("mountain_car", "raw_return", [-100, -500]),
        score("deep_sea", "total_bad_episodes", [1] * 800 + [0] * 200, size=10),
        score("deep_sea", "total_bad_episodes", [1] * 950 + [0] * 250, size=10),
        score("umbrella_length", "total_regret", [2, 0, 0, 0]),
        score("discounting_chain", "total_return", [1, 1.1]),
        score("memory_len", "total_perfect", [1, 1, 0]),
    ]
    assert found == pytest.approx([0.8, 0.75, 0.65, 0.6, 0.5, 0.8, 1, 0, 0, 0.5, 1])
    assert bsuite.experiment_score("catch", [1, 0.5]) == 0.75
    assert bsuite.experiment_score("catch_noise", [1, 0.5]) == 0.625


def test_a_bsuite_run_stops_only_once_its_pass_or_failure_is_certain():
    def decided(regrets):
        return bsuite.is_decided("umbrella_length", [{"total_regret": x} for x in regrets], 8)

    assert [decided(x) for x in ([2], [2, 2], [0] * 6, [0] * 7)] == [False, True, False, True]
    assert not bsuite.is_decided("catch", [{"total_regret": 2}] * 7, 8)


def test_a_bsuite_trial_logs_each_episodes_part_of_its_totals():
    (row,) = bsuite.trial("bandit_scale", 0, episodes=2_000, algorithm="random")
    assert row["steps"] == 2_000 and row["score"] < 0.05
