"""The numbers in an episode's last `info` are logged, stored, plotted and compared."""

import numpy as np
import pytest

import bdqn_jax as bdqn
from tests.tasks import HostTabular, JaxTabular, train


class Host(HostTabular):
    def step(self, action):
        *step, _ = super().step(action)
        odd = {"text": "no number", "array": np.zeros(2), "episode": {"r": 1}, "=a,b": {"c": 7}}
        return *step, {"is_success": step[2], "time": self.time} | odd


class Compiled(JaxTabular):
    def info(self, state, layout):
        return {"is_success": (state[0] == 0) & (state[1] == 3), "time": state[1]}


@pytest.mark.parametrize("env", [Host, Compiled()])
def test_the_last_info_of_each_episode_is_kept(env, tmp_path):
    reports = []
    train(env, run_dir=tmp_path, total_timesteps=400, callback=reports.append, eval_epsilon=1)
    bdqn.resume(tmp_path, env=env, total_timesteps=600, progress=False)
    run = bdqn.load_run(tmp_path)
    assert {*run.info["name"]} == {"is_success", "time", *["_a_b/c"] * (env is Host)}
    times = run.info[run.info["name"] == "time"]
    assert times[["episode", "value"]].tolist() == run.episodes[["episode", "length"]].tolist()
    evaluated = run.evaluation_info[run.evaluation_info["name"] == "time"]
    assert evaluated["value"].tolist() == run.evaluations["length"].tolist()
    assert {"info/is_success", "eval/info/is_success"} <= {x for r in reports for x in r.metrics}
    recent = run.episodes["length"][-20:].mean()
    assert bdqn.compare(run, metric="time")["tasks"][0]["iqm_time"] == pytest.approx(recent)
    assert run.plot(metric="time").axes[0].lines[0].get_ydata()[-1] == pytest.approx(recent)
    scores = bdqn.evaluate(run, env=env, epsilon=1)["seeds"][0]["policies"]["vote"]
    assert scores["info"]["time"] == pytest.approx(scores["mean_length"])
    assert 0 < scores["info"]["is_success"] < 1


def test_progress_shows_loss_and_length(capsys):
    bdqn.train(config=train(total_timesteps=200).config)
    assert "length 5  loss " in capsys.readouterr().err
