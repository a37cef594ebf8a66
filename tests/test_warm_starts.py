"""Runs that start from a policy, from logged data, or from a run in memory."""

import dataclasses

import gymnasium
import numpy as np
import pytest

import bdqn_jax as bdqn
from tests.tasks import TINY, Cue, HostTabular, JaxTabular, Tabular, assert_same_run, train

IDLE = {"total_timesteps": 4, "learning_starts": 100, "eval_every": 0, "progress": False}
OFFLINE = {"total_timesteps": 1_500, "eval_every": 1_500, "torso_sizes": 16, "gamma": 0.8}
OFFLINE |= {"learning_rate": 0.01, "target_period": 10, "buffer_size": 256, "progress": False}


@pytest.fixture(scope="module")
def source():
    return train(prior_scale=2, num_seeds=2, seed=3, gamma=0.9)


def logged(count=203, actions=(0, 1), shift=0):
    """Steps of the tabular task from anywhere, each of which a time limit cuts."""
    rng = np.random.default_rng(0)
    pair = rng.integers(3, size=count), rng.choice(actions, count)
    return {
        "obs": pair[0],
        "action": pair[1],
        "reward": Tabular.REWARD[pair] + shift,
        "next_obs": Tabular.NEXT[pair],
        "terminated": Tabular.TERMINAL[pair],
        "truncated": np.ones(count, bool),
    }


def test_a_run_in_memory_saves_and_resumes_as_one_on_disk(source, tmp_path):
    straight = train(prior_scale=2, num_seeds=2, seed=3, gamma=0.9, total_timesteps=800)
    saved = source.save(tmp_path / "first")
    assert_same_run(saved, source)
    copy = saved.save(tmp_path / "copy")
    for held in (source, source, copy):
        assert_same_run(bdqn.resume(held, total_timesteps=800, progress=False), straight)
    assert bdqn.load_run(saved.path).summary["steps"] == source.summary["steps"] == 600
    with pytest.raises(bdqn.BdqnError, match="already holds a run"):
        source.save(saved.path)
    with pytest.raises(bdqn.BdqnError, match="no checkpoint"):
        bdqn.resume(train(checkpoint_every=0), total_timesteps=800)


def test_a_runs_config_trains_it_again(source):
    assert_same_run(bdqn.train(config=source.config, progress=False), source)
    made = bdqn.resolve_config("DeepSea-5", config=bdqn.Config(gamma=0.5), n_step=2)
    assert made == bdqn.resolve_config("DeepSea-5", config={"gamma": 0.5, "n_step": 2})
    assert made.explorer and made.gamma == 0.5


def test_evaluate_takes_whatever_a_user_holds_and_reads_no_log(source, tmp_path):
    path = source.save(tmp_path / "run").path
    (path / "episodes.csv").write_text("no table")
    source.policy(4).save(tmp_path / "policy.npz")
    held = source, source.policy(4), path, tmp_path / "policy.npz"
    results = [bdqn.evaluate(each, seed=4, episodes=20, epsilon=0.5) for each in held]
    assert all(result == results[0] for result in results)


def test_a_run_keeps_its_python_objects_for_resuming_and_evaluating():
    run = train(HostTabular, acting=bdqn.exploration.greedy, total_timesteps=200)
    assert bdqn.resume(run, total_timesteps=400).summary["steps"] == 400
    assert bdqn.evaluate(run.policy(), episodes=2)["episodes"] == 2
    assert bdqn.resume(run.policy(), total_timesteps=100).config.env == "HostTabular"


def test_a_warm_start_has_the_sources_values_settings_and_task(source, tmp_path):
    path = source.save(tmp_path / "source").path
    run, cells = bdqn.train(init_from=path, n_step=2, **IDLE), np.arange(25)
    assert (run.config.gamma, run.config.n_step, run.config.seeds) == (0.9, 2, range(3, 5))
    for seed in run.config.seeds:
        ours, theirs = run.policy(seed), source.policy(seed)
        np.testing.assert_array_equal(ours.q_values(cells), theirs.q_values(cells))
        np.testing.assert_array_equal(ours.layout[0], theirs.layout[0])
    assert run.config.init_from == str(path)
    assert run.summary["origin"]["init_from"]["seeds"] == [3, 4]


def test_heads_repeat_and_priors_take_their_new_scale(source):
    policy, cells = source.policy(4), np.arange(25)
    q = bdqn.train(init_from=policy, num_heads=5, prior_scale=6, **IDLE).policy().q_values(cells)
    expected = policy.q_values(cells) + 2 * policy.weights.prior["values"]
    np.testing.assert_allclose(q, expected[:, [0, 1, 2, 0, 1]], atol=1e-5)


def test_the_default_agent_starts_in_a_changed_environment_with_its_statistics():
    def cue(offset):
        space = gymnasium.spaces.Box(-1e9, 1e9, (1,), np.float64)
        return lambda: Cue(space, lambda bit, rng: [offset + bit])

    small = {"buffer_size": 256, "num_envs": 2, "torso_sizes": 8, "progress": False}
    first = bdqn.train(cue(1e6), total_timesteps=1_500, learning_rate=0.01, **small)
    second = bdqn.train(cue(1e6 + 0.01), init_from=first, num_envs=2, **IDLE)
    assert second.config.explorer and bdqn.evaluate(second)["mean_return"] == 1


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("DeepSea-6", {}, "25 categories, and this environment gives shape .. with 36"),
        ("DeepSea-5", {"hidden_sizes": 9}, "network differs"),
        ("DeepSea-5", {"offline": True}, "Give a dataset"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(env, settings, message, source, tmp_path):
    with pytest.raises(bdqn.BdqnError, match=message):
        bdqn.train(env, init_from=source, run_dir=tmp_path / "run", **IDLE | settings)
    assert not any(tmp_path.iterdir())


def test_offline_values_are_those_of_dynamic_programming(tmp_path):
    """Every step is truncated, so this needs truncation to bootstrap and termination not to."""
    np.savez(tmp_path / "data.npz", **logged())
    run = bdqn.train(
        dataset=tmp_path / "data.npz", conservatism=0, run_dir=tmp_path / "run", **OFFLINE
    )
    q = run.policy().q_values(np.arange(3)).mean(axis=1)
    np.testing.assert_allclose(q, Tabular.optimal_q(0.8), atol=0.03)
    assert not len(run.episodes) and run.summary["origin"]["dataset"]["transitions"] == 203
    (tmp_path / "data.npz").unlink()
    assert bdqn.resume(run.path, total_timesteps=1_600).summary["updates"] == 1_600
    assert bdqn.evaluate(run, env=HostTabular, episodes=2)["mean_return"] == pytest.approx(0.1)


def test_offline_an_action_that_the_data_lacks_is_not_chosen():
    """Every reward is negative, so an untrained value of about 0 would look best."""
    run = bdqn.train(JaxTabular(), dataset=logged(actions=[1], shift=-2), offline=True, **OFFLINE)
    assert run.policy().predict(np.arange(3)).tolist() == [1, 1, 1]
    assert bdqn.compare(run)["tasks"][0]["iqm_return"] == 0.5
    with pytest.raises(bdqn.BdqnError, match="nothing can correct a bonus"):
        bdqn.train(JaxTabular(), dataset=logged(), offline=True, algorithm="rnd")


def test_a_dataset_fills_replay_before_the_first_step():
    """The agent takes two steps of its own, and learns the rest from the data."""
    settings = TINY | {"total_timesteps": 2, "learning_starts": 0, "steps_per_update": 0.001}
    settings |= {"gamma": 0.8, "learning_rate": 0.01, "target_period": 10, "prior_scale": 0}
    run = bdqn.train(HostTabular, dataset=bdqn.Transition(**logged()), n_step=3, **settings)
    q = run.policy().q_values(np.arange(3)).mean(axis=1)
    np.testing.assert_allclose(q, Tabular.optimal_q(0.8), atol=0.05)
    assert run.summary["steps"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truncated": None, "done": [0] * 203}, "lacks truncated.*a time limit must not"),
        ({"reward": np.zeros(7)}, "reward 7, next_obs 203"),
        ({"obs": [[0], [0, 1]]}, "obs is ragged"),
        ({"obs": np.zeros((203, 2), int)}, r"rows of shape \(2,\)"),
        ({"obs": np.arange(203)}, "row 3 of the dataset, obs is not finite, or out of range"),
        (
            {"action": np.arange(203)},
            "row 2 of the dataset, action is 2, and actions run from 0 to 1",
        ),
        ({"action": np.full(203, 0.5)}, "action is 0.5"),
        ({"reward": np.full(203, np.nan)}, "reward is not finite"),
    ],
)
def test_a_bad_dataset_is_refused(changes, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        bdqn.resolve_config(HostTabular, dataset=logged() | changes)


def test_replay_grows_to_hold_a_dataset_unless_its_size_is_given():
    plain, filled = (bdqn.resolve_config(HostTabular, dataset=x) for x in (None, logged()))
    assert dataclasses.replace(filled, dataset="", buffer_size=filled.buffer_size - 208) == plain
    with pytest.raises(bdqn.BdqnError, match="at least 208"):
        bdqn.resolve_config(HostTabular, dataset=logged(), buffer_size=100)


@pytest.mark.filterwarnings("ignore")
def test_minari_gives_the_steps_that_it_collected(tmp_path, monkeypatch):
    import minari

    from bdqn_jax.training import datasets

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, steps = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=12)), []
    for push in (lambda n: 0, lambda n: n % 2):
        obs, ended = env.reset(seed=0)[0], False
        while not ended:
            after, reward, *ends, _ = env.step(action := push(len(steps)))
            steps.append((obs, action, reward, after, *ends))
            obs, ended = after, any(ends)
    env.create_dataset("test/pushes-v0")
    data = datasets.read("minari:test/pushes-v0")
    for found, expected in zip(data, zip(*steps, strict=True), strict=False):
        np.testing.assert_array_equal(found, expected)
    assert data.terminated.sum() == data.truncated.sum() == 1
    with pytest.raises(bdqn.BdqnError, match="minari download"):
        datasets.read("minari:test/other-v0")
