"""Learn from logged steps alone, then go on in the environment, which has changed since."""

import gymnasium
import numpy as np

import bdqn_jax as bdqn

# A log of random play on the frozen lake. It tells a fall or the goal from the time limit.
env = gymnasium.make("FrozenLake-v1", is_slippery=False)
rng, steps, obs = np.random.default_rng(0), [], env.reset(seed=0)[0]
for action in rng.integers(4, size=10_000):
    next_obs, reward, terminated, truncated, _ = env.step(action)
    steps.append((obs, action, reward, next_obs, terminated, truncated))
    obs = env.reset()[0] if terminated or truncated else next_obs
log = bdqn.Transition(*map(np.array, zip(*steps, strict=True)))

lake = {"backend": "gymnasium", "gamma": 0.9, "progress": False}
offline = bdqn.train(
    "FrozenLake-v1",  # only evaluations play it
    env_args={"is_slippery": False},
    dataset=log,
    offline=True,
    total_timesteps=4_000,
    **lake,
)
print("From the log alone:", bdqn.evaluate(offline)["mean_return"])

# Now a hole has opened beside the goal, and another has frozen over.
changed = {"is_slippery": False, "desc": ["SFFF", "FHFF", "FFFF", "HFHG"]}
stale = bdqn.evaluate(offline, env=lambda **_: gymnasium.make("FrozenLake-v1", **changed))
online = bdqn.train(
    "FrozenLake-v1", env_args=changed, init_from=offline, total_timesteps=10_000, **lake
)
before, after = stale["mean_return"], bdqn.evaluate(online)["mean_return"]
print(f"On the changed lake: {before} before going on, and {after} after")
assert bdqn.evaluate(offline)["mean_return"] == 1 and (before, after) == (0, 1)
