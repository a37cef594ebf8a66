"""A user's components, the built-in baselines, and the agent that is stepped by hand."""

import collections
import random

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import bdqn_jax as bdqn
from bdqn_jax.networks.modules import MLP
from tests.tasks import HostTabular, JaxTabular, Sampled, Tabular, assert_same_weights, train

KEY = jax.random.key(0)


class Alternating(bdqn.Actor):
    """Takes the heads in turn, an episode each."""

    def init(self, key, sizes):
        return -1

    def act(self, state, key, view):
        state += view.first
        return state, view.q[state % len(view.q)].argmax()

    def head(self, state):
        return state


class Counts(bdqn.Bonus):
    def init(self, key, sizes):
        return jnp.zeros(25)

    def observe(self, state, key, step):
        state = state.at[step.next_obs].add(1)
        return state, state[step.next_obs] ** -0.5


class Annealed(bdqn.Objective):
    def init(self, key, sizes):
        return 0

    def loss(self, state, key, batch, estimates):
        spread = estimates.q.var(axis=1).mean()
        return state + 1, estimates.td_loss + spread / (1 + state), {"updates": state + 1}


class ByValue(bdqn.samplers.Prioritized):
    def priority(self, metrics):
        return metrics.q_taken.std(axis=1)


STATEFUL = {
    "actor": Alternating(),
    "bonus": Counts(),
    "objective": Annealed(),
    "sampler": ByValue(),
}
STATEFUL["probe"] = lambda agent: agent.states


@pytest.mark.core
def test_a_run_with_stateful_components_resumes_bit_for_bit(tmp_path):
    reports, seeds = [], {"num_seeds": 2, "seeds_per_call": 2}
    whole = train(callback=reports.append, **seeds, **STATEFUL)
    train(run_dir=tmp_path, total_timesteps=334, **seeds, **STATEFUL)
    with pytest.raises(
        bdqn.BdqnError, match="pass actor=, bonus=, objective=, sampler=, probe= again"
    ):
        bdqn.resume(tmp_path, total_timesteps=600)
    resumed = bdqn.resume(tmp_path, total_timesteps=600, progress=False, **STATEFUL)
    np.testing.assert_array_equal(resumed.episodes, whole.episodes)
    assert_same_weights(resumed.policy(1), whole.policy(1))
    states = whole.probes[-1]["value"]
    assert resumed.probes[-1]["value"] == states
    assert (sum(states["bonus"]), states["objective"], states["actor"]) == (600, 280, [59, 59])
    assert whole.episodes["head"][-1] == 59 and reports[-1].metrics["objective/updates"] == 280
    played = bdqn.evaluate(tmp_path, episodes=1, actor=Alternating())["seeds"][1]["policies"]
    assert played.keys() == {"vote", "acting"}


def test_components_keep_their_state_on_the_host_loop_and_across_a_resume(tmp_path):
    train(HostTabular, run_dir=tmp_path, total_timesteps=200, **STATEFUL)
    run = bdqn.resume(tmp_path, env=HostTabular, total_timesteps=400, progress=False, **STATEFUL)
    states = run.probes[-1]["value"]
    assert (sum(states["bonus"]), states["objective"]) == (400, 180)


@pytest.mark.parametrize("method", ["observe", "learn"])
def test_a_bonus_is_learned_and_is_in_no_score(method):
    def constant(self, state, key, given):
        return state, jnp.full(len(given.action), 4.0)

    bonus = type("Constant", (bdqn.Bonus,), {method: constant})()
    settings = {"gamma": 0, "n_step": 1, "epsilon_end": 1, "learning_rate": 0.02}
    run = train(JaxTabular(), bonus=bonus, bonus_scale=0.5, **settings)
    q = run.policy().q_values(np.arange(3)).mean(axis=1)
    np.testing.assert_allclose(q, Tabular.REWARD + 2, atol=0.05)
    assert max(run.returns().max(), run.evaluations["return"].max()) < 1


def test_a_bonus_is_told_of_the_episodes_that_begin_after_a_resume(tmp_path):
    class Starts(bdqn.Bonus):
        def init(self, key, sizes):
            return jnp.zeros(sizes.num_envs, int)

        def observe(self, state, key, step):
            return state + step.first, 0 * step.reward

    given = {"bonus": Starts(), "probe": lambda agent: agent.states["bonus"]}
    given["env"] = lambda: Sampled(Discrete(2), length=7)
    train(run_dir=tmp_path, total_timesteps=20, **given)
    run = bdqn.resume(tmp_path, total_timesteps=24, progress=False, **given)
    assert [probe["value"] for probe in run.probes] == [[2, 2], [3, 3]]


def test_components_see_observations_as_the_environment_gives_them():
    class Latest(bdqn.Bonus):
        def init(self, key, sizes):
            return sizes.obs

        def observe(self, state, key, step):
            return step.obs, jnp.zeros(len(step.obs))

    def env():
        space = Box(0, 9_999, (), np.int64)
        return gymnasium.wrappers.TransformObservation(HostTabular(), lambda x: 700 + x, space)

    run = train(env, bonus=Latest(), probe=lambda agent: agent.states["bonus"], total_timesteps=8)
    assert set(run.probes[0]["value"]) <= {700, 701, 702}


class Decaying:
    def __init__(self):
        self.calls = 0

    def __call__(self, key, q, head):
        self.calls += 1
        return q[head].argmax() if self.calls > 1_000 else jnp.int32(0)


class Forgetful(bdqn.Bonus):
    def __init__(self):
        self.seen = collections.Counter()

    def observe(self, state, key, step):
        self.seen["steps"] += 1
        return super().observe(state, key, step)


class Remembering(bdqn.Actor):
    def act(self, state, key, view):
        self.last = view.q[0].argmax()
        return state, self.last


def closure():
    history = []
    return lambda errors: history.append(0) or errors**2


def component(base, **methods):
    return type("Own", (base,), {name: staticmethod(each) for name, each in methods.items()})()


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"acting": Decaying()}, "acting keeps Python state"),
        ({"loss": closure()}, "loss keeps Python state"),
        ({"bonus": Forgetful()}, "bonus.observe keeps Python state"),
        ({"actor": Remembering()}, "actor.act keeps Python state"),
        ({"acting": lambda key, q, head: int(random.random() < 1e-9)}, "random numbers"),
        ({"acting": lambda key, q, head: int(np.argmax(np.array(q[head])))}, "cannot be traced"),
        ({"acting": lambda key, q, head: 0 if q[head, 0] > 0 else 1}, "jnp.where"),
        ({"acting": lambda key, q, head: q[head].max()}, r"integers of shape \[\]; got float32"),
        ({"acting": lambda key, q, head: None}, "got None"),
        ({"loss": lambda errors: errors.mean()}, r"numbers of shape \[16, 3\]"),
        ({"mask": lambda key, shape: jnp.ones(shape[0])}, r"numbers of shape \[2, 3\]"),
        ({"target_rule": lambda online, target: target.max()}, r"numbers of shape \[3\]"),
        ({"actor": component(bdqn.Actor, act=lambda *_: 0)}, r"must return \(state, action\)"),
        (
            {"actor": component(bdqn.Actor, init=lambda *_: 0, act=lambda s, *_: (s + 0.5, 0))},
            "from a float",
        ),
        (
            {
                "sampler": component(
                    bdqn.Sampler, sample=lambda *x: (jnp.full(x[3], 249), jnp.ones(x[3]))
                )
            },
            "holds no transition",
        ),
        ({"bonus": component(bdqn.Bonus, init=lambda key: 0)}, r"take \(self, key, sizes\)"),
        ({"bonus": component(bdqn.Bonus, observ=lambda *_: 0)}, "Did you mean observe"),
        ({"acting": Alternating()}, "Pass it as actor="),
        ({"bonus": Counts}, "an instance of Bonus"),
    ],
)
def test_a_function_that_cannot_be_compiled_as_it_stands_is_named(part, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        train(**part)


def test_a_function_may_fill_a_cache_and_hold_arrays():
    cache, table = {}, np.arange(2.0)
    rule = lambda key, q, head: (q[head] + cache.setdefault("table", table)).argmax()  # noqa: E731
    assert train(acting=rule, total_timesteps=20).summary["finished"]


def logged(size=400):
    """A walk in `Tabular`, in order of time."""
    env, rng, rows = HostTabular(), np.random.default_rng(0), []
    obs, _ = env.reset()
    for action in rng.integers(2, size=size):
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    return bdqn.Transition(*map(np.array, zip(*rows, strict=True)))


def tabular_agent(**settings):
    defaults = {"num_envs": 4, "num_heads": 2, "hidden_sizes": 16, "buffer_size": 400}
    defaults |= {"algorithm": "bootstrapped"}
    return bdqn.make_agent(Tabular.observation_space, Tabular.action_space, **defaults | settings)


@pytest.mark.core
def test_one_program_learns_for_each_of_several_discounts_from_a_filled_replay():
    agent, data = tabular_agent(learning_rate=3e-3, target_period=20), logged()

    @jax.jit
    @jax.vmap
    def q_values(gamma):
        state = agent.fill(agent.init(KEY, gamma=gamma), data)
        state, _ = jax.lax.scan(lambda state, _: agent.learn(state), state, length=2_000)
        return agent.q_values(state, np.arange(3)).mean(axis=1)

    expected = [Tabular.optimal_q(gamma) for gamma in (0, 0.8)]
    np.testing.assert_allclose(q_values(jnp.array([0, 0.8])), expected, atol=0.02)
    with pytest.raises(bdqn.BdqnError, match="Did you mean gamma"):
        agent.init(KEY, gama=0.5)


def test_replay_can_be_read_and_no_return_spans_unrelated_transitions():
    agent = tabular_agent(num_envs=1, n_step=2, gamma=0.5)
    data = bdqn.Transition([0, 1, 0], [1, 1, 0], [1, 2, 4], [1, 2, 0], False, False)
    state = agent.fill(agent.init(KEY), data)
    batch = agent.transitions(state)
    assert agent.size(state) == 3
    found = np.column_stack([batch.obs, batch.action, batch.reward, batch.discount, batch.next_obs])
    np.testing.assert_array_equal(found, [[0, 1, 2, 0.5, 2], [1, 1, 2, 1, 2], [0, 0, 4, 1, 0]])


def test_an_agent_is_pure_and_names_what_goes_wrong():
    agent = tabular_agent(epsilon_start=1, epsilon_end=1)
    state, obs = agent.init(KEY), np.zeros(4, int)
    chex.assert_trees_all_equal(agent.act(state, obs), agent.act(state, obs))
    assert agent.policy(state).predict(0) in (0, 1)
    for call, message in [
        (lambda: agent.learn(state), "Observe before you learn"),
        (lambda: agent.observe(state, bdqn.Transition(obs, obs, np.nan, obs, 0, 0)), "NaN"),
        (lambda: agent.observe(state, bdqn.Transition(obs, obs + 2, 0, obs, 0, 0)), "out of range"),
        (lambda: agent.act(state, obs, np.ones((4, 2))), "masked=True"),
        (lambda: agent.fill(state, logged(5)), "multiple of num_envs"),
    ]:
        with pytest.raises(bdqn.BdqnError, match=message):
            call()


def test_a_noisy_layer_follows_its_definition():
    """Fortunato et al.: w = mu + sigma * f(e_out) f(e_in), b likewise, f(x) = sign(x) sqrt|x|."""
    layer, x = MLP((), 300, noisy=True), np.linspace(-1, 2, 100)[None]
    variables = layer.init(KEY, x)
    mean, sigma = (np.asarray(variables["params"][name]) for name in ("mean_0", "sigma_0"))
    np.testing.assert_allclose(
        [mean.min(), mean.max(), mean.std()], [-0.1, 0.1, 0.1 / 3**0.5], rtol=0.02
    )
    np.testing.assert_allclose(sigma, 0.5 / 10)
    plain = layer.apply(variables, x)
    np.testing.assert_allclose(plain, x @ mean[:, :-1].T + mean[:, -1], atol=1e-5)

    def noise(key, x):
        return layer.apply(variables, x, rngs={"noise": key}) - layer.apply(variables, x)

    square = np.sqrt(2 / np.pi)  # The mean of f(e)^2.
    found = jax.vmap(noise, (0, None))(jax.random.split(KEY, 2_000), x).var()
    assert found == pytest.approx(0.05**2 * square * (square * (x**2).sum() + 1), rel=0.08)
    assert np.linalg.matrix_rank(noise(KEY, np.eye(100)), tol=1e-4) == 1


def test_noisy_nets_explore_without_epsilon_learn_their_noise_and_predict_without_it():
    agent = tabular_agent(algorithm="noisy", num_heads=1)
    assert agent.config.epsilon_start == agent.config.epsilon_end == 0
    state = start = agent.fill(agent.init(KEY), logged())
    _, actions = jax.lax.scan(lambda state, _: agent.act(state, np.zeros(4, int)), state, length=50)
    assert set(actions.ravel().tolist()) == {0, 1}
    state, _ = agent.learn(state)
    sigmas = (each.learner.params.heads.rest["params"]["sigma_1"] for each in (start, state))
    assert not np.array_equal(*sigmas)
    np.testing.assert_array_equal(*(agent.policy(state).q_values(0) for _ in range(2)))


def test_random_network_distillation_follows_its_definition():
    """Burda et al.: the error on whitened, clipped frames, over the deviation of its returns."""
    agent = bdqn.make_agent(
        Box(-9, 9, (3,)), Discrete(2), algorithm="rnd", num_envs=8, bonus_rate=1e-3
    )
    rnd, state = agent._agent.components(agent.numbers).bonus, agent.init(KEY)
    frames = np.random.default_rng(0).normal([5, 0, 0], [1e-2, 1, 1e3], (40, 8, 3)).astype("f")
    frames[-1, 0, 1] = 1e3
    start, errors, sums = state.bonus, [], [0]
    for tick, obs in enumerate(frames):
        state = agent.observe(
            state, bdqn.Transition(obs, np.zeros(8, int), 0, obs, tick % 3, False)
        )
        seen = frames[: tick + 1].reshape(-1, 3).astype(float)
        x = np.clip((obs - seen.mean(axis=0)) / seen.std(axis=0), -5, 5)
        gap = rnd.predictor.apply(start["predictor"], x) - rnd.target.apply(start["target"], x)
        errors.append(np.square(gap).mean(axis=1))
        sums.append(0.99 * sums[-1] + errors[-1])
    stored = agent.transitions(state).reward[-8:]
    np.testing.assert_allclose(stored, 0.5 * errors[-1] / np.std(sums[1:]), rtol=0.01)

    state, _ = jax.lax.scan(lambda state, _: agent.learn(state), state, length=500)
    chex.assert_trees_all_equal(state.bonus["target"], start["target"])
    familiar, novel = (
        rnd.errors(state.bonus, x).mean() for x in (frames[0], frames[0] + [0.05, 0, 0])
    )
    assert familiar < 0.2 * np.mean(errors[-2]) and novel > 3 * familiar


def test_the_baselines_train_on_stacked_images():
    def env():
        space = Box(0, 255, (32, 32), np.uint8)
        show = lambda x: np.full((32, 32), x, np.uint8)  # noqa: E731
        return gymnasium.wrappers.TransformObservation(HostTabular(), show, space)

    settings = {"noisy_layers": True, "sampler": "prioritized", "dithering": "ez-greedy"}
    run = train(env, algorithm="rnd", frame_stack=2, torso_sizes=8, total_timesteps=100, **settings)
    assert np.isfinite(run.values["value"]).all() and len(run.values)
