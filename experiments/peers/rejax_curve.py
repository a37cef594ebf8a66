"""The learning curve of rejax's PQN or DQN on gymnax; or with `whole`, one plain run."""

from typing import Any

import jax
import jax.numpy as jnp
import rejax
from flax import linen as nn
from rejax.evaluate import evaluate
from timing import SETTINGS, curve

AGENT = SETTINGS["agent"]


class Convolution(nn.Module):
    """The front of the network that PQN's authors use on MinAtar, which rejax lacks."""

    @nn.compact
    def __call__(self, x: Any) -> Any:
        # As a product with patches: inside a loop on the CPU, a convolution's gradient is slow.
        patches = [x[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
        x = nn.relu(nn.LayerNorm()(nn.Dense(16)(jnp.concatenate(patches, axis=-1))))
        return x.reshape(len(x), -1)


def with_convolution(plain: nn.Module) -> nn.Module:
    """The same kind of agent, with one dense layer of 128 behind a convolution."""

    class Agent(type(plain)):
        @nn.compact
        def __call__(self, obs: Any) -> Any:
            return super().__call__(Convolution()(obs))

    return Agent((128,), plain.activation, plain.action_dim)


algorithm = getattr(rejax, SETTINGS["library"]).create(env=SETTINGS["env"], **AGENT)
if SETTINGS.get("convolution"):
    algorithm = algorithm.replace(agent=with_convolution(algorithm.agent))


def train(state: Any) -> Any:
    """The body of rejax's own `train`, up to the next evaluation."""
    iterations = SETTINGS["every"] // (AGENT["num_envs"] * AGENT.get("num_steps", 1))
    return jax.lax.fori_loop(0, iterations, lambda _, own: algorithm.train_iteration(own), state)


def score(state: Any) -> Any:
    """The mean return of the policy that rejax evaluates."""
    env, params = algorithm.env, algorithm.env_params
    sizes = SETTINGS["episodes"], params.max_steps_in_episode
    return evaluate(algorithm.make_act(state), state.rng, env, params, *sizes)[1].mean()


keys = [jax.random.PRNGKey(seed) for seed in SETTINGS["seeds"]]
if SETTINGS.get("whole"):
    print(jax.jit(algorithm.train)(keys[0])[1][1][-1].mean())
else:
    states, options = jax.vmap(algorithm.init_state)(jnp.stack(keys)), SETTINGS["compiler_options"]
    states = jax.tree.map(
        lambda x, like: x.astype(like.dtype), states, jax.eval_shape(jax.vmap(train), states)
    )
    each = jax.vmap(train) if SETTINGS["vmap"] else lambda all_: jax.lax.map(train, all_)
    compiled = jax.jit(each).lower(states).compile(options)
    curve(states, lambda all_: jax.block_until_ready(compiled(all_)), jax.jit(jax.vmap(score)))
