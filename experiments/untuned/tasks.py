"""Sparse tasks as a user might write them. `TASKS[name]()` makes one.

Each has `good`, the mean evaluation return at which it is solved.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import bdqn_jax as bdqn


class Sea(bdqn.JaxEnv):
    """Deep Sea, seen through an encoding and paid in some unit."""

    observation_space, action_space = None, Discrete(2)

    def __init__(self, encoding, unit=1.0, size=30):
        self.encoding, self.unit, self.size, self.good = encoding, unit, size, 0.985 * unit
        rng = np.random.default_rng(5)
        self.codes = jnp.asarray(rng.normal(size=(size**2, 32)), jnp.float32)
        self.backdrop = jnp.asarray(rng.integers(128, size=(64, 64, 1)), jnp.uint8)
        shape = self.look(jax.random.key(0), 0, 0).shape
        self.observation_space = {
            "index": Discrete(size**2),
            "picture": Box(0, 255, (64, 64, 1), np.uint8),
        }.get(encoding, Box(-np.inf, np.inf, shape))

    def look(self, key, row, column):
        row = jnp.minimum(row, self.size - 1)
        cell, place = row * self.size + column, jnp.array([row, column], jnp.float32)
        match self.encoding:
            case "index":
                return cell
            case "code":
                return self.codes[cell]
            case "coordinates":
                return place
            case "noisy-coordinates":
                return place + 0.1 * jax.random.normal(key, (2,))
            case "noise-inputs":
                return jnp.concatenate([self.codes[cell], jax.random.normal(key, (8,))])
            case "picture":  # Neighbouring cells' sprites overlap.
                sprite = jnp.full((5, 5, 1), 255, jnp.uint8)
                return jax.lax.dynamic_update_slice(self.backdrop, sprite, (2 * row, 2 * column, 0))

    def layout(self, key):
        return jax.random.bernoulli(key, 0.5, (self.size, self.size)).astype(jnp.int32)

    def reset(self, key, layout):
        return (jnp.int32(0), jnp.int32(0)), self.look(key, 0, 0)

    def step(self, key, state, action, layout):
        (row, column), last = state, self.size - 1
        right = action == layout[row, column]
        reward = self.unit * right * ((column == last) - 0.01 / self.size)
        state = row + 1, jnp.clip(column + 2 * right - 1, 0, last)
        return state, self.look(key, *state), reward, row == last, False


class KeyAndDoor(bdqn.JaxEnv):
    """A 17 x 17 room with a wall down the middle, seen as (x, y, has the key), for 100 steps.

    The key lies below the start, the door is at the top, and the goal is in the far corner.
    """

    observation_space, action_space = Box(0, np.float32([16, 16, 1])), Discrete(4)
    good = 0.99

    def reset(self, key, layout):
        return jnp.zeros(4, jnp.int32), jnp.zeros(3)

    def step(self, key, state, action, layout):
        move = jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[action]
        place, has_key, time = jnp.clip(state[:2] + move, 0, 16), state[2], state[3] + 1
        x, y = jnp.where((place[0] != 8) | ((place[1] == 0) & (has_key == 1)), place, state[:2])
        state = jnp.array([x, y, has_key | ((x == 0) & (y == 16)), time])
        won = (x == 16) & (y == 16)
        return state, state[:3].astype(jnp.float32), won, won, time == 100


class CostlyCar(bdqn.JaxEnv):
    """A mountain car that pays 1 at the top, charges for each push, and has 200 steps."""

    observation_space = Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07]))
    action_space, good = Discrete(3), 0.3

    def reset(self, key, layout):
        obs = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return (obs, jnp.int32(0)), obs

    def step(self, key, state, action, layout):
        (x, speed), time = state[0], state[1] + 1
        speed = jnp.clip(speed + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * x), -0.07, 0.07)
        x = jnp.clip(x + speed, -1.2, 0.6)
        obs = jnp.array([x, jnp.where((x <= -1.2) & (speed < 0), 0, speed)])
        return (obs, time), obs, (x >= 0.5) - 0.004 * (action != 1), x >= 0.5, time == 200


class Corridor(bdqn.JaxEnv):
    """A robot in an S-shaped corridor, in millimetres, whose moves are imprecise.

    Each of its 150 steps costs 20, until it is at the far end.
    """

    observation_space, action_space = Box(0, 9_000, (2,)), Discrete(4)
    good = -1_500

    def reset(self, key, layout):
        place = jax.random.uniform(key, (2,), minval=200, maxval=800)
        return (place, jnp.int32(0)), place

    def step(self, key, state, action, layout):
        move = jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[action]
        new = jnp.clip(state[0] + 600 * move + 60 * jax.random.normal(key, (2,)), 0, 8_999)
        lane, new_lane, time = state[0][1] // 3_000, new[1] // 3_000, state[1] + 1
        is_open = jnp.where(jnp.minimum(lane, new_lane) == 0, new[0] > 7_500, new[0] < 1_500)
        place = jnp.where((lane == new_lane) | is_open, new, state[0])
        return (place, time), place, -20.0, (place > 8_000).all(), time == 150


class Safe(bdqn.JaxEnv):
    """Twelve digits from 0 to 4 open a safe that holds 5,000. Walking away pays 50 at any time.

    A wrong digit ends the episode. The lamps count the right ones in binary, beside a thermometer.
    """

    observation_space = Dict(lamps=MultiBinary(4), kelvin=Box(0, 400, (1,)))
    action_space, good = Discrete(6), 4_900

    def look(self, key, count):
        lamps = (count >> jnp.arange(4) & 1).astype(jnp.int8)
        return {"lamps": lamps, "kelvin": 293 + 0.5 * jax.random.normal(key, (1,))}

    def layout(self, key):
        return jax.random.randint(key, (12,), 0, 5)

    def reset(self, key, layout):
        return jnp.int32(0), self.look(key, 0)

    def step(self, key, count, action, layout):
        right = action == layout[count]
        opens = right & (count == 11)
        reward = 5_000 * opens + 50 * (action == 5)
        return count + right, self.look(key, count + right), reward, opens | ~right, False


class WindyRooms(bdqn.JaxEnv):
    """Nine rooms of 7 x 7, seen as (x, y) beside four noise inputs, for 120 steps.

    One move in ten goes a random way. A near corner pays 0.001 and ends the episode; the far one
    pays 0.02.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (6,)), Discrete(4)
    good = 0.018

    def look(self, key, place):
        return jnp.concatenate([place / 22, 100 * jax.random.normal(key, (4,))])

    def reset(self, key, layout):
        return (jnp.zeros(2, jnp.int32), jnp.int32(0)), self.look(key, jnp.zeros(2))

    def step(self, key, state, action, layout):
        key, wind_key = jax.random.split(key)
        wind = jax.random.randint(wind_key, (), 0, 40)
        move = jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])[jnp.where(wind < 4, wind, action)]
        new, time = jnp.clip(state[0] + move, 0, 22), state[1] + 1
        place = jnp.where(((new % 8 == 7) & (new[::-1] % 8 != 3)).any(), state[0], new)
        near, far = (place == jnp.array([6, 0])).all(), (place == 22).all()
        return (
            (place, time),
            self.look(key, place),
            0.001 * near + 0.02 * far,
            near | far,
            time == 120,
        )


ENCODINGS = "index", "code", "coordinates", "picture", "noisy-coordinates", "noise-inputs"
TASKS = {
    **{f"sea-{encoding}": functools.partial(Sea, encoding) for encoding in ENCODINGS},
    "sea-large-rewards": functools.partial(Sea, "code", 100.0),
    "sea-small-rewards": functools.partial(Sea, "code", 0.01),
    "key-and-door": KeyAndDoor,
    "costly-car": CostlyCar,
    "corridor": Corridor,
    "safe": Safe,
    "windy-rooms": WindyRooms,
}
