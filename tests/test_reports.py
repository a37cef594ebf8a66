import numpy as np
import pytest
import scipy.stats

import bdqn_jax as bdqn
from bdqn_jax.reports import atari, statistics
from bdqn_jax.runs import tables
from tests.tasks import train


def made_up(finals, env="Chain-9", steps=100, finished=True, **settings):
    """Each seed has an episode every 10 steps, which pays its final until step 100, then 0."""
    config = bdqn.Config(env=env, num_seeds=len(finals), **settings)
    rows = [
        (seed, step // 10, step, final * (step <= 100), 10, 0)
        for step in range(10, steps + 1, 10)
        for seed, final in zip(config.seeds, finals, strict=True)
    ]
    empty = {name: np.zeros(0, dtype) for name, dtype in tables.DTYPES.items()}
    summary = {"finished": finished, "steps": steps, "seeds": [{"steps": steps}] * len(finals)}
    episodes = {"episodes": np.array(rows, tables.DTYPES["episodes"])}
    return bdqn.Run(
        config, summary, **empty | episodes, probes=[], visits={}, path=None, _policy=None
    )


def test_compare_pools_seeds_at_a_common_step():
    result = bdqn.compare(
        made_up([0, 4], label="a"),
        made_up([6, 100], label="a", seed=2, steps=300),
        made_up([4, 5], label="b", steps=200, finished=False),
    )
    first = result["tasks"][0]
    assert (first["step"], first["seeds"], first["iqm_return"]) == (100, 4, 5)
    assert result["overall"][0]["normalised_iqm"] == pytest.approx(0.05)
    assert result["improvement"][0]["probability"] == (0 + 0.5 + 2 + 2) / 8
    assert "b on Chain-9 is unfinished." in result["notes"]


def test_atari_is_normalised_by_random_and_human_scores():
    result = bdqn.compare(made_up([14.6], "Pong-v5"), made_up([0, 0], "Freeway-v5"))
    assert result["overall"][0]["normalised_iqm"] == pytest.approx(1 / 3)
    assert result["tasks"][0]["interval"] is None
    assert len(atari.SCORES) == 57


def test_runs_that_cannot_be_pooled_are_refused():
    with pytest.raises(bdqn.BdqnError, match="both have seed 1"):
        bdqn.compare(made_up([1, 2]), made_up([3], seed=1))
    assert len(bdqn.compare(made_up([1]), made_up([2]), labels=["a", "b"])["improvement"]) == 1
    with pytest.raises(bdqn.BdqnError, match="own acting may differ"):
        bdqn.compare(*(made_up([1], seed=n, python_objects=("acting",)) for n in (0, 1)))
    with pytest.raises(bdqn.BdqnError, match="differ in gamma"):
        bdqn.compare(made_up([1]), made_up([3], seed=1, gamma=0.5))


def test_intervals_cover_the_truth_about_as_often_as_they_claim(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    rng, covered = np.random.default_rng(0), []
    true_chance = scipy.stats.norm.cdf(0.5 / np.sqrt(2))
    for _ in range(200):
        tasks = [rng.normal(centre, 1, 20) for centre in (-1, 0, 1)]
        better = [rng.normal(centre + 0.5, 1, 20) for centre in (-1, 0, 1)]
        estimates = [
            (statistics.interval(tasks[1]), 0),
            (statistics.interval(*tasks, statistic=statistics.interquartile_mean), 0),
            (statistics.improvement(better, tasks), true_chance),
        ]
        covered.append([found.low <= truth <= found.high for found, truth in estimates])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.94, atol=0.045)


def test_resampling_stays_within_each_task():
    estimate = statistics.interval([0, 0, 0], [1, 1], [5], statistic=statistics.interquartile_mean)
    assert estimate == (0.5, 0.5, 0.5)


def test_a_figure_has_its_panels_and_keeps_labels_as_text(tmp_path):
    label = r"_$\nonsense$"
    run = train(num_seeds=2, label=label)
    returns, values, _, visits, _ = run.plot(tmp_path / "figure.svg").axes
    assert returns.get_legend().get_texts()[0].get_text() == f"{label} (2 seeds)"
    final = np.mean([run.returns(seed)[-20:] for seed in (0, 1)])
    assert returns.lines[0].get_ydata()[-1] == pytest.approx(final)
    assert len(values.lines) == 3
    assert visits.images[0].get_array().sum(axis=1).tolist() == [120] * 5
