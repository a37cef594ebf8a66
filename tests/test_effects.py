"""Every setting changes what it says it does."""

import functools

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import bdqn_jax as bdqn
from bdqn_jax.settings.definitions import SETTINGS
from tests.tasks import JaxTabular, opened, train

SMALL = {
    "algorithm": "bootstrapped",
    "num_envs": 4,
    "num_heads": 3,
    "hidden_sizes": 4,
    "batch_size": 8,
    "buffer_size": 64,
}
SMALL |= {"target_period": 3, "total_timesteps": 400, "learning_rate": 0.05}
BASES = {
    "plain": {},
    "hopeful": {"algorithm": "optimistic", "prior_scale": 2, "input_rate": 0.1, "max_grad_norm": 5},
    "softmax": {"acting": "softmax", "reward_noise": 0.1, "bonus": "rnd", "sampler": "prioritized"},
    "dithered": {
        "acting": "ucb",
        "epsilon_start": 0.5,
        "epsilon_steps": 40,
        "dithering": "ez-greedy",
    },
    "torso": {"torso_sizes": 4},
    "explorer": {"algorithm": "explorer", "torso_sizes": 4, "epsilon_start": 0, "epsilon_end": 0},
    "squared": {"loss": "squared"},  # Huber's gradient ignores the size of a large error.
}
ACTIONS, STORED, LEARNED = range(3)
"""The first thing that a setting of the agent changes."""
AGENT = {
    "algorithm": ("plain", "thompson", ACTIONS),
    "num_heads": ("plain", 9, ACTIONS),
    "acting": ("plain", "vote", ACTIONS),
    "frame_stack": ("plain", 2, ACTIONS),
    "torso": ("torso", "none", ACTIONS),
    "torso_sizes": ("torso", 5, ACTIONS),
    "layer_norm": ("torso", True, ACTIONS),
    "hidden_sizes": ("plain", 5, ACTIONS),
    "activation": ("plain", "tanh", ACTIONS),
    "dueling": ("plain", True, ACTIONS),
    "noisy_layers": ("plain", True, ACTIONS),
    "normalize_observations": ("plain", False, ACTIONS),
    "byte_scale": ("plain", 8, ACTIONS),
    "standardize_priors": ("hopeful", False, ACTIONS),
    "prior_scale": ("hopeful", 0.01, ACTIONS),
    "optimism": ("hopeful", 7, ACTIONS),
    "temperature": ("softmax", 9, ACTIONS),
    "ucb_lambda": ("dithered", -9, ACTIONS),
    "epsilon_start": ("dithered", 1, ACTIONS),
    "epsilon_end": ("dithered", 1, ACTIONS),
    "epsilon_steps": ("dithered", 1, ACTIONS),
    "dithering": ("dithered", "epsilon-greedy", ACTIONS),
    "repeat_exponent": ("dithered", 0.5, ACTIONS),
    "explorer": ("plain", True, ACTIONS),
    "planned_share": ("explorer", 0, ACTIONS),
    "novelty_share": ("explorer", 0, ACTIONS),
    "count_elements": ("explorer", False, ACTIONS),
    "repeat_penalty": ("explorer", 9, ACTIONS),
    "novelty_gamma": ("explorer", 0.5, LEARNED),
    "cell_rate": ("explorer", 0.1, LEARNED),
    "normalize_rewards": ("plain", True, LEARNED),
    "mask": ("plain", "poisson", STORED),
    "mask_prob": ("plain", 0.1, STORED),
    "n_step": ("plain", 3, STORED),
    "buffer_size": ("plain", 8, STORED),
    "clip_rewards": ("plain", True, STORED),
    "reward_scale": ("plain", 2, STORED),
    "reward_noise": ("softmax", 1, STORED),
    "relative_noise": ("softmax", 1, STORED),
    "bonus": ("plain", "rnd", STORED),
    "bonus_scale": ("softmax", 2, STORED),
    "bonus_rate": ("softmax", 0.1, LEARNED),
    "gamma": ("plain", 0.5, LEARNED),
    "target_rule": ("squared", "plain", LEARNED),
    "target_period": ("plain", 1, LEARNED),
    "averaging": ("explorer", 0.9, LEARNED),
    "action_gap": ("plain", 0.9, LEARNED),
    "conservatism": ("plain", 1, LEARNED),
    "loss": ("plain", "squared", LEARNED),
    "compute_dtype": ("plain", "bfloat16", LEARNED),
    "optimizer": ("plain", "rmsprop", LEARNED),
    "learning_rate": ("plain", 0.01, LEARNED),
    "optimizer_eps": ("plain", 1, LEARNED),
    "input_rate": ("hopeful", 0.5, LEARNED),
    "max_grad_norm": ("hopeful", 0.01, LEARNED),
    "batch_size": ("plain", 9, LEARNED),
    "sampler": ("plain", "prioritized", LEARNED),
    "recent_fraction": ("plain", 1, LEARNED),
    "priority_exponent": ("softmax", 2, LEARNED),
    "importance_exponent": ("softmax", 0, LEARNED),
    "importance_steps": ("softmax", 10**6, LEARNED),
}
RUNS = [
    {
        "num_envs": (3, lambda run: run.summary["steps"] == 102),
        "seed": (7, lambda run: run.episodes["seed"].min() == 7),
        "num_seeds": (2, lambda run: len({*run.episodes["seed"]}) == 2),
        "label": ("mine", lambda run: bdqn.compare(run)["tasks"][0]["label"] == "mine"),
        "preset": ("bsuite", lambda run: run.policy().weights.prior is not None),
        "max_episode_steps": (2, lambda run: {*run.episodes["length"]} == {2}),
        "eval_per_head": (True, lambda run: "head-2" in run.evaluations["policy"]),
        "eval_acting": (True, lambda run: "acting" in run.evaluations["policy"]),
        "eval_max_steps": (1, lambda run: {*run.evaluations["length"]} == {1}),
    },
    {
        "learning_starts": (80, lambda run: run.summary["updates"] == 10),
        "sticky_actions": (1, lambda run: np.allclose(run.returns(), 0.4)),
        "checkpoint_every": (30, lambda run: (run.path / "checkpoints/90").exists()),
        "eval_episodes": (0, lambda run: not len(run.evaluations)),
    },
    {
        "total_timesteps": (110, lambda run: run.summary["steps"] == 110),
        "steps_per_update": (5, lambda run: run.summary["updates"] == 14),
        "log_every": (25, lambda run: {*run.values["step"]} == {50, 76, 100}),
        "eval_every": (40, lambda run: run.evaluations["step"].tolist() == [40, 80, 110]),
        "eval_epsilon": (
            1,
            lambda run: bdqn.evaluate(run)["seeds"][0]["policies"]["vote"]["std_return"] > 0.1,
        ),
    },
]
"""Settings of the run that can be told apart in one run, each with what it should lead to."""
ATARI = {
    "full_action_space": True,
    "noop_max": 1,
    "terminal_on_life_loss": False,
    "sticky_actions": 1,
}
ELSEWHERE = {
    *("env", "backend", "env_args", "single_copy", "fire_on_reset"),  # test_own_envs
    *("use_action_mask", "stop_when_solved", "time_limit", "python_objects"),
    *("parallel", "seeds_per_call"),  # devices
    *("init_from", "dataset", "offline"),  # test_warm_starts
    "recall",  # test_recall
}


def test_every_setting_is_tested():
    assert {*AGENT, *ATARI, *ELSEWHERE}.union(*RUNS) == set(SETTINGS)


@functools.cache
def program(base, changes=(), last_stage=LEARNED):
    """From an agent's numbers to its actions, its replay, and what it then learns."""
    settings = SMALL | BASES[base] | dict(changes)
    if settings.get("torso") == "none":
        del settings["torso_sizes"]
    space = Box(0, 255, (3,), np.uint8)
    frames = np.random.default_rng(0).integers(256, size=(13, 4, 3), dtype=np.uint8)
    if base == "explorer":  # Short episodes through the same few frames.
        space, frames = MultiDiscrete([256] * 3), np.tile(frames[[0, 1, 2, 1], :1], (31, 4, 1))
    agent = bdqn.make_agent(space, Discrete(4), **settings)

    def tick(state, pair):
        state, action = agent.act(state, pair[0])
        ends = (pair[1] == frames[0]).all()
        step = bdqn.Transition(pair[0], action, 4 * action - 6, pair[1], ends, 0)
        return agent.observe(state, step), action

    @jax.jit
    def run(numbers):
        state = agent.init(jax.random.key(0), **numbers)
        state, actions = jax.lax.scan(tick, state, (frames[:-1], frames[1:]))
        stored = agent._gather(state, np.arange(3), np.arange(3))
        if last_stage < LEARNED:
            return (actions, stored)[: last_stage + 1]
        state, _ = jax.lax.scan(lambda state, _: agent.learn(state), state, length=40)
        return actions, stored, (state.learner.policy_weights, state.bonus, state.explorer)

    return run, agent.numbers


@pytest.mark.parametrize("name", AGENT)
def test_a_setting_of_the_agent_changes_its_own_stage_and_none_before(name):
    base, value, stage = AGENT[name]
    run, numbers = program(base)
    if name in numbers:
        assert program(base, ((name, value),))[1][name] == value
        changed = run(numbers | {name: float(value)})
    else:
        other, own = program(base, ((name, value),), stage)
        changed = other(own)
    same = [
        jax.tree.structure(a) == jax.tree.structure(b)
        and jax.tree.all(jax.tree.map(np.array_equal, a, b))
        for a, b in zip(run(numbers), changed, strict=False)
    ]
    assert same[: stage + 1] == [True] * stage + [False]


@pytest.mark.parametrize("changes", RUNS)
def test_each_setting_of_the_run_does_as_it_says(changes, tmp_path):
    settings = {"total_timesteps": 100} | {name: value for name, (value, _) in changes.items()}
    run = train(JaxTabular(), run_dir=tmp_path, **settings)
    assert [name for name, (_, holds) in changes.items() if not holds(run)] == []


@pytest.mark.parametrize("name", ATARI)
def test_a_setting_of_atari_changes_the_game(name):
    def play(**settings):
        with opened("SpaceInvaders-v5", **settings) as envs:
            steps = [envs.step(np.array([2 + n // 9 % 2], np.int32)) for n in range(400)]
        return np.array([step.result.obs for step in steps]), [step.terminal[0] for step in steps]

    same = list(map(np.array_equal, play(), play(**{name: ATARI[name]}), strict=True))
    assert same == [True, False] if name == "terminal_on_life_loss" else not same[0]
