"""The learning curve of SBX's DQN on envpool, for some seeds in turn."""

import numpy as np
import sbx
from pool import Pool
from timing import SETTINGS, curve

ENV, EPISODES, AGENT = SETTINGS["env"], SETTINGS["episodes"], dict(SETTINGS["agent"])
COUNT, DECAY = AGENT.pop("num_envs"), AGENT.pop("epsilon_steps")


def model(seed: int) -> sbx.DQN:
    """Each call of `learn` has its own progress, so epsilon follows the steps instead."""
    own = sbx.DQN(
        "MlpPolicy", Pool(ENV, COUNT, seed=1_000 * seed, num_threads=1), seed=seed, **AGENT
    )
    own.exploration_schedule = lambda _: max(
        own.exploration_final_eps, 1 - own.num_timesteps / DECAY
    )
    # Each model compiles for itself, so its first updates are not timed.
    return own.learn(AGENT["learning_starts"] + 128, log_interval=None)


def train(models: list[sbx.DQN]) -> list[sbx.DQN]:
    """Up to the next evaluation."""
    for own in models:
        own.learn(SETTINGS["every"], reset_num_timesteps=False, log_interval=None)
    return models


def score(own: sbx.DQN) -> float:
    """The greedy policy's mean return over one episode of each environment."""
    obs, returns, running = testing.reset(), np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        obs, reward, ended, _ = testing.step(own.predict(obs, deterministic=True)[0])
        returns, running = returns + running * reward, running & ~ended
    return returns.mean()


testing = Pool(ENV, EPISODES, seed=10**6, num_threads=1)
curve([*map(model, SETTINGS["seeds"])], train, lambda models: [*map(score, models)])
