"""Cart-pole swing-up, as in bsuite: the pole starts at the bottom, and pushing has a cost."""

import dataclasses
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bdqn_jax.envs.jax_env import Task
from bdqn_jax.settings.presets import Settings
from bdqn_jax.types import Key, Tree

GRAVITY, FORCE, POLE_MASS, TOTAL_MASS, HALF_POLE = 9.8, 10.0, 0.1, 1.1, 0.5
SECONDS_PER_STEP, STEPS, TRACK, PUSH_COST = 0.01, 1_001, 3.0, 0.1
SWUNG_UP_RETURN = 100


@dataclasses.dataclass(frozen=True)
class CartpoleSwingup(Task):
    """Pays 1 while the pole is high and slow and the cart is central. Level 0 is the easiest.

    At level n, high is a cosine above n/20, and central is within 1 - n/20 of the middle.
    """

    SIZES = range(20)
    observation_space = gymnasium.spaces.Box(-jnp.inf, jnp.inf, (8,))
    action_space = gymnasium.spaces.Discrete(3)
    """Push left, wait, or push right."""

    def reset(self, key: Key, layout: Tree) -> tuple[Tree, Tree]:
        """The cart's position and speed, the pole's angle and spin, and the step."""
        hanging = jnp.array([0, 0, jnp.pi, 0])
        state = hanging + jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05), jnp.int32(0)
        return state, self.observe(state)

    def step(self, key: Key, state: Tree, action: Int[Array, ""], layout: Tree) -> Any:
        """One Euler step. The time is observed, so the episode's end is a termination."""
        (_, speed, angle, spin), push = state[0], action - 1
        sin, cos, lever = jnp.sin(angle), jnp.cos(angle), POLE_MASS * HALF_POLE / TOTAL_MASS
        drive = FORCE * push / TOTAL_MASS + lever * spin**2 * sin
        turning = (GRAVITY * sin - cos * drive) / (4 / 3 * HALF_POLE - lever * cos**2)
        rates = jnp.array([speed, drive - lever * turning * cos, spin, turning])
        state = state[0] + SECONDS_PER_STEP * rates, state[1] + 1
        obs = self.observe(state)
        balanced = (obs[3] > self.size / 20) & (obs[6] > 0) & (obs[7] > 0)
        over = (state[1] >= STEPS) | (jnp.abs(obs[0]) > 1)
        return state, obs, balanced - PUSH_COST * jnp.abs(push), over, False

    def observe(self, state: Tree) -> Float[Array, "8"]:
        """Position, speed, sine, cosine, spin, time, and signs for being central and slow."""
        (x, speed, angle, spin), time = state
        flags = jnp.where(
            jnp.array([jnp.abs(x) < 1 - self.size / 20, jnp.abs(spin) < 1]), 1.0, -1.0
        )
        motion = [
            x / TRACK,
            speed / TRACK,
            jnp.sin(angle),
            jnp.cos(angle),
            spin,
            time / (STEPS - 1),
        ]
        return jnp.array([*motion, *flags])

    @property
    def protocol(self) -> Settings:
        """About 1,000 episodes of one environment."""
        lengths = {"total_timesteps": 1_000 * STEPS, "eval_every": 20 * STEPS}
        return lengths | {"num_envs": 1, "eval_episodes": 1}

    def solved_at(self, returns: Any, evaluations: Any) -> int | None:
        """The first training episode that bsuite counts as a swing-up."""
        return next((int(n) + 1 for n in (returns > SWUNG_UP_RETURN).nonzero()[0]), None)
