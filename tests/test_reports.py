import csv
import json

import numpy as np
import pytest
import scipy.stats

import bdqn_jax as bdqn
from bdqn_jax.reports import atari, statistics
from bdqn_jax.runs import tables
from tests.tasks import train


def with_returns(by_seed, env="Chain-9", finished=True, summary=(), **settings):
    """Each seed has an episode every 10 steps, and a step takes a hundredth of a second."""
    steps = 10 * max(map(len, by_seed))
    config = bdqn.Config(env=env, num_seeds=len(by_seed), **{"total_timesteps": steps} | settings)
    rows = [
        (seed, n, 10 * n, value, 10, 0)
        for seed, own in zip(config.seeds, by_seed, strict=True)
        for n, value in enumerate(own, 1)
    ]
    found = {name: np.zeros(0, dtype) for name, dtype in tables.DTYPES.items()}
    found["episodes"] = np.array(sorted(rows, key=lambda row: row[2]), tables.DTYPES["episodes"])
    seeds = [{"steps": 10 * len(own), "episodes": len(own)} for own in by_seed]
    own = {"finished": finished, "steps": steps, "seeds": seeds, "training_seconds": steps / 100}
    return bdqn.Run(config, own | dict(summary), **found, probes=[], visits={}, path=None)


def made_up(finals, env="Chain-9", steps=100, **settings):
    """Each seed's episodes pay its final until step 100, and then 0."""
    return with_returns([[x] * 10 + [0] * (steps // 10 - 10) for x in finals], env, **settings)


def in_cell(finals, **grid):
    label = " ".join(f"{name}={value}" for name, value in grid.items())
    return made_up(finals, label=label, summary={"origin": {"grid": grid}})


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
        bdqn.compare(made_up([1]), made_up([3], seed=1, gamma=0.5), labels=["a", "a"])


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


def test_unlabelled_runs_are_named_by_what_differs():
    result = bdqn.compare(
        [made_up([1]), made_up([2], gamma=0.5, label="explorer"), made_up([3], algorithm="dqn")]
    )
    names = [row["label"] for row in result["tasks"]]
    assert names == ["explorer gamma=0.99", "explorer gamma=0.5", "dqn"]


@pytest.mark.parametrize("others", [[], [made_up([10, 10], label="b")]])
def test_a_score_that_cannot_be_normalised_says_so(others):
    result = bdqn.compare(made_up([10, 10, 10], label="a"), *others)
    assert result["tasks"][0]["iqm_return"] == 10 and result["overall"] == []
    assert "cannot be normalised" in result["tasks"][0]["normalised_by"]
    assert [row["probability"] for row in result["improvement"]] == [0.5] * len(others)


@pytest.mark.parametrize(
    ("options", "column", "expected"),
    [
        ({"smoothing": 2}, "iqm_return", [3, 2]),
        ({"by": "area", "smoothing": 1}, "iqm_area", [3, 1.5]),
        ({"by": "area", "smoothing": 2}, "iqm_area", [3.25, 1.5]),
        ({"by": "steps", "threshold": 4, "smoothing": 1}, "iqm_steps", [20, None]),
        ({"by": "episodes", "threshold": 2, "smoothing": 2}, "iqm_episodes", [2, 3]),
        ({"by": "seconds", "threshold": 4, "smoothing": 2}, "iqm_seconds", [0.3, None]),
        ({"metric": "length"}, "iqm_length", [10, 10]),
    ],
)
def test_each_score_equals_its_hand_worked_value(options, column, expected):
    runs = with_returns([[0, 6, 2, 4]], label="a"), with_returns([[0, 2, 2, 2, 9]], label="b")
    result = bdqn.compare(*runs, **options)
    assert [row[column] for row in result["tasks"]] == pytest.approx(expected)
    assert result["improvement"][0]["probability"] == (0.5 if "metric" in options else 1)
    json.dumps(result, allow_nan=False)


def test_the_lucky_episodes_that_end_first_do_not_stand_for_the_start_of_a_run():
    run = with_returns([[100] + [0] * 39])
    run.episodes["step"] = np.repeat([200, 400], 20)
    run.episodes["step"][0] = 190
    assert bdqn.compare(run, by="area")["tasks"][0]["iqm_area"] == 2.5
    assert bdqn.plot(run).axes[0].lines[0].get_ydata().max() == 5


def test_a_single_value_is_drawn_as_a_point():
    assert bdqn.plot(with_returns([[3]])).axes[0].lines[0].get_marker() == "o"


def test_a_run_that_a_rule_stopped_keeps_its_score_and_cuts_no_other_short():
    early = with_returns([[1, 1]], label="a", total_timesteps=100)
    result = bdqn.compare(early, with_returns([[0] * 9 + [5]], label="b"), smoothing=1)
    assert [(row["step"], row["iqm_return"]) for row in result["tasks"]] == [(100, 1), (100, 5)]


def test_a_label_stays_text_in_every_format():
    result = bdqn.compare(made_up([1, 3], label="=a_b|$x$ & 5%\n\\end"), made_up([2], label="[b]"))
    row = next(csv.DictReader(result.format("csv").splitlines()))
    assert (row["label"], row["iqm_return"]) == ("'=a_b|$x$ & 5%\\n\\end", "2.0")
    assert r"| =a\_b\|\$x\$ \& 5%\\n\\end | 2 [1, 3] |" in result.format("markdown")
    latex = result.format("latex").splitlines()
    assert latex[5].startswith(r"=a\_b\textbar{}\$x\$ \& 5\%\textbackslash{}n\textbackslash{}end &")
    assert latex[6] == r"{[}b{]} & $2$ \\"
    assert json.loads(result.format("json"))["tasks"][1]["label"] == "[b]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "steps"}, "needs the threshold"),
        ({"threshold": 3}, "Set by"),
        ({"metric": "retrun"}, "Did you mean return"),
        ({"smoothing": 0}, "at least 1"),
        ({"source": "evaluation"}, "any evaluation return"),
        ({"kind": "heatmap"}, "Give a sweep"),
        ({"kind": "profile"}, "it has one label"),
        ({"x": "days"}, "steps, episodes, seconds"),
    ],
)
def test_a_report_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        bdqn.plot(made_up([1, 2]), **options)


@pytest.mark.parametrize("count", [1, 6, 30])
def test_the_legend_is_clear_of_the_data_and_inside_the_figure(count):
    figure = bdqn.plot([in_cell([n, n + 1], learning_rate=n, prior_scale=5) for n in range(count)])
    figure.draw_without_rendering()
    (axes,), legend = figure.axes, figure.legends[0].get_window_extent()
    assert len(axes.lines) == count and not legend.overlaps(axes.get_tightbbox())
    assert 0 <= legend.x0 < legend.x1 <= figure.bbox.x1


@pytest.mark.parametrize(("x", "end"), [("steps", 30), ("episodes", 3), ("seconds", 0.3)])
def test_a_curve_runs_along_the_chosen_axis(x, end):
    line = bdqn.plot(with_returns([[0, 2, 4], [2, 4, 8]]), x=x, smoothing=2).axes[0].lines[0]
    assert line.get_ydata().tolist() == [2, 4.5] and line.get_xdata()[-1] == pytest.approx(end)


def test_a_heatmap_puts_each_score_in_its_place():
    runs = [in_cell([1], rule="a", rate=0.1), in_cell([2], rule="a", rate=0.2)]
    axes = bdqn.plot(*runs, in_cell([7], rule="b"), kind="heatmap").axes[0]
    assert axes.images[0].get_array().tolist() == [[1, 2], [7, 7]]
    assert [text.get_text() for text in axes.get_xticklabels()] == ["0.1", "0.2"]


def test_a_profile_weighs_tasks_alike():
    runs = [made_up([0, 4], label="a"), made_up([1], label="b")]
    runs += [made_up([9], "Chain-5", label="a"), made_up([3, 3, 3], "Chain-5", label="b")]
    a, b = bdqn.plot(runs, kind="profile").axes[0].lines
    assert np.interp([0.1, 0.5], *a.get_data()).tolist() == [0.75, 0.75]
    assert np.interp([0.1, 0.5], *b.get_data()).tolist() == [0.5, 0]


def test_diagnostics_share_a_scale_and_keep_labels_as_text(tmp_path):
    label = r"_$\nonsense$"
    run = train(num_seeds=2)
    runs, files = (run, train(total_timesteps=200)), ("figure.svg", "figure.pdf")
    for name in files:
        figure = bdqn.plot(*runs, labels=[label, "b"], kind="diagnostics", output=tmp_path / name)
    returns, values, _, visits, fewer, _ = figure.axes
    assert figure.legends[0].get_texts()[0].get_text() == label
    final = np.mean([run.returns(seed)[-20:] for seed in (0, 1)])
    assert returns.lines[0].get_ydata()[-1] == pytest.approx(final)
    assert len(values.lines) == 6 and visits.images[0].norm is fewer.images[0].norm
    assert visits.images[0].get_array().sum(axis=1).tolist() == [120] * 5
