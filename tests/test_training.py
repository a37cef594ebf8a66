import json

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bdqn_jax as bdqn
from bdqn_jax.loops import seeds
from bdqn_jax.loops.base import Trace
from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.parallel import devices
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.training import memory
from bdqn_jax.training.history import History
from tests.tasks import (
    TINY,
    HostTabular,
    JaxTabular,
    Tabular,
    assert_same_weights,
    found,
    loop_of,
    train,
)

LOOPS = ["DeepSea-5", "CartPole-v1"]


@pytest.mark.parametrize("env", [JaxTabular(), HostTabular], ids=["compiled", "host"])
def test_both_loops_learn_exact_values_through_truncation(env):
    run = train(
        env,
        gamma=0.8,
        n_step=1,
        prior_scale=1,
        epsilon_end=1,
        hidden_sizes=16,
        learning_rate=3e-3,
        target_period=20,
        steps_per_update=0.5,
        total_timesteps=2_000,
        eval_every=0,
    )
    expected = np.repeat(Tabular.optimal_q(0.8)[:, None], 3, axis=1)
    np.testing.assert_allclose(run.policy().q_values(np.arange(3)), expected, atol=0.02)
    assert run.visits[0].sum() == run.summary["steps"] == 2_000


def test_rewards_are_clipped_and_then_scaled_for_learning_but_not_in_scores():
    class Generous(JaxTabular):
        REWARD = np.full((3, 2), 5.0)

    settings = {"gamma": 0, "n_step": 1, "epsilon_end": 1, "learning_rate": 0.01}
    run = train(Generous(), clip_rewards=True, reward_scale=0.5, eval_every=0, **settings)
    np.testing.assert_allclose(run.policy().q_values(np.arange(3)), 0.5, atol=0.02)
    np.testing.assert_array_equal(run.returns(), 5 * run.episodes["length"])


def test_bootstrapping_solves_deep_sea_where_dithering_does_not():
    explorer, bootstrapped, dqn = (
        bdqn.train("DeepSea-14", algorithm=name, stop_when_solved=True, progress=False)
        for name in ("explorer", "bootstrapped", "dqn")
    )
    assert bootstrapped.solved_at() == len(bootstrapped.returns()) < 700
    assert explorer.solved_at() < 100
    assert dqn.solved_at() is None


@pytest.mark.parametrize("env", LOOPS)
def test_a_seed_repeats_exactly_whatever_the_chunks_and_its_neighbours(env, monkeypatch):
    pair = train(env, seed=4, num_seeds=2)
    monkeypatch.setattr(seeds, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(seeds, "SECONDS_PER_SEED", 0)
    alone = train(env, seed=5)
    assert_same_weights(pair.policy(5), alone.policy(5))
    for name in ("episodes", "evaluations", "values"):
        both = getattr(pair, name)
        np.testing.assert_array_equal(both[both["seed"] == 5], getattr(alone, name))
    assert not np.array_equal(pair.returns(4), pair.returns(5))


@pytest.mark.parametrize("env", LOOPS)
def test_vmapped_seeds_equal_seeds_run_alone(env):
    together = train(env, num_seeds=2, seeds_per_call=2, total_timesteps=240)
    alone = train(env, seed=1, total_timesteps=240)
    np.testing.assert_array_equal(together.returns(1), alone.returns(1))
    for ours, theirs in zip(
        *(jax.tree.leaves(r.policy(1).weights) for r in (together, alone)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("env", LOOPS)
def test_nothing_recompiles_in_steady_state(env, caplog):
    compilations = {}

    def count(report):
        compilations[report.step] = sum("Compiling" in r.getMessage() for r in caplog.records)

    with jax.log_compiles():
        train(env, callback=count)
    assert compilations[200] == compilations[600] > 0


def test_each_environment_follows_one_head_for_a_whole_episode():
    """With head 0 always staying and the others always moving on, returns reveal the head."""
    run = train(
        JaxTabular(),
        acting=lambda key, q, head: jnp.int32(head > 0),
        epsilon_start=0,
        epsilon_end=0,
    )
    expected = np.where(run.episodes["head"] == 0, 0.4, 0.5)
    np.testing.assert_allclose(run.episodes["return"], expected, atol=1e-6)
    assert set(run.episodes["head"]) == {0, 1, 2}


@pytest.mark.parametrize("env", LOOPS)
def test_an_action_out_of_range_is_named_and_never_reaches_an_environment(env):
    with pytest.raises(bdqn.BdqnError, match="acting rule must give 0 to 1"):
        train(env, acting=lambda key, q, head: head + 2)


@given(
    envs=st.integers(1, 64),
    ratio=st.sampled_from([0.1, 0.25, 1 / 3, 1, 2.5, 4, 100]),
    done=st.sampled_from([0, 7, 10**12]),
)
def test_the_replay_ratio_does_not_depend_on_the_number_of_environments(envs, ratio, done):
    schedule = Schedule(bdqn.Config(num_envs=envs, steps_per_update=ratio, learning_starts=50))
    updates = schedule.updates(done, 200).sum()
    steps = (done + 200) * envs - max(50, done * envs)
    assert abs(updates - steps / ratio) <= 1


def test_epsilon_falls_over_environment_steps():
    class Recorder(bdqn.Actor):
        def init(self, key, sizes):
            return 0.0

        def act(self, state, key, view):
            return view.epsilon, 0

    reports, schedule = [], {"epsilon_start": 1, "epsilon_end": 0.2, "epsilon_steps": 40}
    run = train(
        **{"num_envs": 10, "total_timesteps": 60, "eval_every": 10, "eval_episodes": 0} | schedule,
        actor=Recorder(),
        probe=lambda agent: agent.states["actor"][0],
        callback=reports.append,
    )
    expected = [1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2]
    np.testing.assert_allclose([probe["value"] for probe in run.probes], expected[:-1], rtol=1e-6)
    np.testing.assert_allclose([r.metrics["charts/epsilon"] for r in reports], expected[1:])


@given(seed=st.integers(0, 999), cuts=st.sets(st.integers(1, 29)))
def test_episode_rows_equal_a_plain_tally(seed, cuts):
    rng = np.random.default_rng(seed)
    reward, ended, head = (
        rng.normal(size=(30, 3)),
        rng.random((30, 3)) < 0.2,
        rng.integers(5, size=(30, 3)),
    )
    history = History(7, found("Chain-5", num_envs=3)[1], None)
    for ticks in np.split(np.arange(30), sorted(cuts)):
        history.add_steps(Trace(reward[ticks], ended[ticks], head[ticks], None))
    expected, running = [], [[], [], []]
    for tick, env in np.ndindex(30, 3):
        running[env].append(reward[tick, env])
        if ended[tick, env]:
            total, length = np.cumsum(running[env])[-1], len(running[env])
            expected.append((7, len(expected) + 1, 3 * tick + 3, total, length, head[tick, env]))
            running[env] = []
    assert history.episodes.tolist() == expected


@pytest.mark.core
def test_a_run_directory_reads_back_as_the_run(tmp_path):
    reports = []
    run = train(run_dir=tmp_path, num_seeds=2, callback=reports.append, eval_per_head=True)
    loaded = bdqn.load_run(tmp_path)
    for name in ("episodes", "evaluations", "values"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(run, name))
    assert loaded.config == run.config
    assert_same_weights(loaded.policy(1, best=True), run.policy(1, best=True))
    assert (
        (tmp_path / "episodes.csv").read_text().startswith("seed,episode,step,return,length,head\n")
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["updates"], summary["finished"]) == (600, 280, True)
    assert set(run.evaluations["policy"]) == {"vote", "head-0", "head-1", "head-2"}
    assert sum(len(report.episodes) for report in reports) == len(run.episodes) == 240

    events = EventAccumulator(str(tmp_path / "tensorboard/seed-1")).Reload()
    cleanrl = {"charts/episodic_return", "charts/SPS", "losses/td_loss", "losses/q_values"}
    assert cleanrl | {"ensemble/disagreement"} <= set(events.Tags()["scalars"])
    logged = [(event.step, event.value) for event in events.Scalars("eval/episodic_return")]
    votes = run.evaluations[(run.evaluations["seed"] == 1) & (run.evaluations["policy"] == "vote")]
    np.testing.assert_allclose(logged, votes[["step", "return"]].tolist(), atol=1e-6)


def test_nothing_is_written_without_a_run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train()
    assert not list(tmp_path.iterdir())


def test_a_probe_is_recorded_and_each_seed_stops_by_itself():
    run = train(
        num_seeds=2,
        probe=lambda agent: {"q": agent.q_values(jnp.zeros(1, int))[0], "map": agent.layout},
        stop=lambda history: history.seed == 0 and len(history.probes) == 2,
    )
    assert [seed["steps"] for seed in run.summary["seeds"]] == [400, 600]
    last = {probe["seed"]: probe["value"] for probe in run.probes}
    np.testing.assert_allclose(last[0]["q"], run.policy(0).q_values(0), atol=1e-6)
    assert last[0]["map"] != last[1]["map"]


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("3:cpu:/\n2:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_any_enclosing_cgroup_counts_all_seeds(
    own, file, tmp_path, monkeypatch
):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("20000000000\n")
    (tmp_path / "own").write_text(own + "\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(
        memory.psutil, "virtual_memory", lambda: type("", (), {"available": 10**13})
    )
    with pytest.raises(bdqn.BdqnError, match=r"needs 3\d\.\d GB .* Lower buffer_size or num_seeds"):
        train(buffer_size=10**7, total_timesteps=10**7, num_seeds=100)


def test_a_head_learns_only_from_the_transitions_that_its_masks_keep():
    run = train(JaxTabular(), mask=lambda key, shape: jnp.ones(shape).at[:, 1].set(0))
    start = train(JaxTabular(), total_timesteps=2).policy().q_values(np.arange(3))
    moved = abs(run.policy().q_values(np.arange(3)) - start).max(axis=(0, 2))
    assert (moved > 0).tolist() == [True, False, True]


def test_the_best_policy_is_the_one_from_the_best_evaluation():
    class Fading(HostTabular):
        """Each copy pays less than the one before, but for the second evaluation's."""

        pay = iter([0] * 6 + [2, 2, 9, 9, 1, 1])

        def __init__(self):
            self.REWARD = np.full((3, 2), next(self.pay))

    run = train(Fading, probe=lambda agent: agent.q_values(jnp.arange(3)))
    assert run.evaluations["return"].argmax() == 1
    best, last = (run.policy(best=x).q_values(np.arange(3)) for x in (True, False))
    np.testing.assert_allclose([best, last], [p["value"] for p in run.probes[1:]], atol=1e-6)
    assert abs(best - last).max() > 1e-3


class Counter(bdqn.JaxEnv):
    """Shows the time, and pays the action."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, ()), gymnasium.spaces.Discrete(999)

    def reset(self, key, layout):
        return 1, 1

    def step(self, key, state, action, layout):
        return state + 1, state + 1, action, state == 4, False


def test_evaluation_stacks_frames_as_training_does_with_the_oldest_first():
    class Reader(bdqn.Actor):
        def act(self, state, key, view):
            return state, (view.obs @ jnp.array([100, 10, 1])).astype(int)

    run = train(Counter(), actor=Reader(), frame_stack=3, eval_acting=True, total_timesteps=16)
    expected = 111 + 112 + 123 + 234
    assert set(run.returns()) == {expected}
    assert run.evaluations[run.evaluations["policy"] == "acting"]["return"].tolist() == [expected]


class Doomed(JaxTabular):
    """Some seeds' rewards turn to NaN, late in the run."""

    def layout(self, key):
        return jax.random.bernoulli(key)

    def reset(self, key, layout):
        return (0, 0), 0

    def step(self, key, state, action, layout):
        late = state[1] > 120
        return (0, state[1] + 1), 0, jnp.where(layout & late, jnp.nan, 1), False, False


def test_a_stopped_seed_cannot_end_its_neighbours():
    settings = {"num_seeds": 4, "seeds_per_call": 4, "eval_episodes": 0}
    run = train(Doomed(), probe=lambda x: x.layout, stop=lambda h: h.probes[0]["value"], **settings)
    assert {seed["steps"] for seed in run.summary["seeds"]} == {200, 600}


def test_a_guarded_optimiser_carries_a_run_through_losses_that_are_not_finite():
    def flaky(error):
        return jnp.square(error) * jnp.where(error.sum() > 0, jnp.nan, 1)

    guarded = optax.apply_if_finite(optax.adam(1e-3), 10**6)
    assert train(loss=flaky, optimizer=guarded).summary["finished"]
    with pytest.raises(bdqn.BdqnError, match="diverged"):
        train(loss=flaky, optimizer=optax.adam(1e-3))


@pytest.mark.parametrize("env", LOOPS)
def test_other_rates_and_scales_need_no_other_program(env):
    def programs(scale):
        names = (
            "gamma",
            "learning_rate",
            "prior_scale",
            "epsilon_end",
            "reward_noise",
            "bonus_scale",
        )
        loop = loop_of(env, bonus="rnd", sampler="prioritized", **dict.fromkeys(names, scale))
        return [function.lower(*shapes).as_text() for function, shapes in loop.functions().values()]

    assert programs(0.5) == programs(0.25)


def test_seeds_with_different_rates_train_in_one_call():
    loop, seeds = loop_of("DeepSea-5", Placement(2), **TINY | {"num_seeds": 2}), range(2)
    loop.compile(fresh=True)
    group = loop.start(seeds, loop.init(seeds, {"learning_rate": [1e-3, 0.05]}), 0, [])
    group.advance(Schedule(loop.config).updates(0, 60), 0, seeds)
    alone = train(seed=1, learning_rate=0.05, total_timesteps=120).policy().weights.params
    together = jax.tree.map(lambda x: x[1], group.state.agent.learner.params)
    chex.assert_trees_all_close(together, alone, atol=1e-3)


def test_a_run_like_an_earlier_one_compiles_nothing_and_has_its_own_numbers(monkeypatch):
    first = train()
    monkeypatch.setattr(devices, "compiler_options", lambda: {"no such option": 1})
    again, other = train(), train(gamma=0.5, total_timesteps=400)
    assert_same_weights(first.policy(), again.policy())
    monkeypatch.undo()
    with jax.default_matmul_precision("highest"):  # Under other options, it is compiled anew.
        assert_same_weights(other.policy(), train(gamma=0.5, total_timesteps=400).policy())
