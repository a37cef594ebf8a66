"""Steps a second of bsuite's default JAX Bootstrapped DQN on its own Deep Sea."""

from bsuite.baselines.jax import boot_dqn
from bsuite.environments.deep_sea import DeepSea
from timing import SETTINGS, report

env = DeepSea(SETTINGS["size"], mapping_seed=42)
agent = boot_dqn.default_agent(env.observation_spec(), env.action_spec())


def episode() -> int:
    """Play and learn from one episode."""
    now = env.reset()
    while not now.last():
        action = agent.select_action(now)
        before, now = now, env.step(action)
        agent.update(before, action, now)
    return SETTINGS["size"]


for _ in range(128 // SETTINGS["size"]):  # Learning starts at step 128, in the untimed episode.
    episode()
report(episode)
