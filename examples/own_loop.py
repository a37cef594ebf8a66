"""Step the agent by hand: your own loop, on a gymnasium vector environment."""

import gymnasium
import jax
import numpy as np

import bdqn_jax as bdqn

envs = gymnasium.make_vec(
    "CartPole-v1", 8, "sync", vector_kwargs={"autoreset_mode": "Disabled"}
)  # We reset them ourselves, so that every step is a real one.
agent = bdqn.make_agent(
    envs.single_observation_space,
    envs.single_action_space,
    num_envs=envs.num_envs,
    donate=True,  # Each call uses up the state that it is given, so replay is never copied.
)


def score(policy, episodes=5):
    """The mean return of the heads' vote."""
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        (obs, _), over = env.reset(seed=seed), False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(policy.predict(obs))
            total, over = total + reward, terminated or truncated
    return total / episodes


state = agent.init(jax.random.key(0))
before = score(agent.policy(state))
obs, _ = envs.reset(seed=0)
for _ in range(2_000):
    state, action = agent.act(state, obs)
    next_obs, reward, terminated, truncated, _ = envs.step(np.asarray(action))
    step = bdqn.Transition(obs, action, reward, next_obs, terminated, truncated)
    state, obs = agent.observe(state, step), next_obs
    if step.ended.any():
        obs, _ = envs.reset(options={"reset_mask": step.ended})
    if agent.size(state) >= 500:
        state, metrics = agent.learn(state)

after = score(agent.policy(state))
print(f"Replay holds {len(agent.transitions(state).action):,} transitions.")
print(f"The return went from {before:.0f} to {after:.0f}.")
assert after > 100 > before
