"""The programs that a GPU is given, whose host must never wait inside a hot loop."""

import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from bdqn_jax.benchmarks.noise import Noise
from bdqn_jax.loops.schedule import Block, Schedule
from bdqn_jax.parallel import devices
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.settings.definitions import Config
from tests.tasks import assert_same_run, loop_of, train

_FIXED = r"cond \{\s+(%\w+) = stablehlo.constant .*\s+.*stablehlo.compare +LT, %iterArg\w*, \1\b"


def waits(function, shapes):
    """The loops of unknown length, and the branches, in a program as it is lowered for CUDA."""
    traced = function.trace(*shapes)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    loops = text.count("stablehlo.while") - len(re.findall(_FIXED, text))
    # A choice of platform leaves a case that has one branch.
    return loops, len(re.findall(r"^\s*\}, \{$", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("env", "settings", "names"),
    [
        ("DeepSea-10", {}, ["steady"]),
        ("DeepSea-10", {"preset": "bsuite", "steps_per_update": 4, "bonus": "rnd"}, ["steady"]),
        (Noise((84, 84), 6), {"preset": "atari-paper", "sampler": "prioritized"}, ["steady"]),
        ("CartPole-v1", {"backend": "gymnasium"}, ["act", "steady"]),
    ],
)
def test_hot_loops_have_fixed_trip_counts_and_no_branches(monkeypatch, env, settings, names):
    monkeypatch.setattr(devices, "on_gpu", lambda: True)
    functions = loop_of(env, **settings).functions()
    assert [waits(*functions[name]) for name in names] == [(0, 0)] * len(names)


def test_the_count_of_waits_sees_both_kinds():
    def function(x):
        x = jax.lax.fori_loop(
            0, 3, lambda _, y: 2 * y, jax.lax.fori_loop(0, x, lambda n, y: n + y, x)
        )
        return jax.lax.cond(x > 0, lambda: x + 1, lambda: 3 * x)

    assert waits(jax.jit(function), (np.int32(0),)) == (1, 1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("DeepSea-5", {"steps_per_update": 8, "learning_starts": 43}),
        ("CartPole-v1", {"backend": "gymnasium", "steps_per_update": 0.5, "learning_starts": 41}),
    ],
)
def test_blocks_do_the_same_work_as_single_ticks(monkeypatch, env, settings):
    monkeypatch.setattr(devices, "on_gpu", lambda: False)
    plain = train(env, **settings)
    monkeypatch.setattr(devices, "on_gpu", lambda: True)
    calls, call = [], jax.stages.Compiled.__call__
    monkeypatch.setattr(
        jax.stages.Compiled, "__call__", lambda own, *args: calls.append(own) or call(own, *args)
    )
    in_blocks = train(env, **settings)
    assert_same_run(plain, in_blocks, exactly=False)
    assert len(set(calls)) == (3 if env == "DeepSea-5" else 7)  # Every program had its turn.


@hypothesis.given(st.integers(0, 6), st.integers(0, 8), st.integers(0, 99), st.integers(1, 900))
def test_a_chunk_is_split_into_blocks_and_little_else(envs, steps, start, ticks):
    config = Config(num_envs=2**envs, steps_per_update=2.0**steps, learning_starts=0)
    schedule = Schedule(config)
    updates, block = schedule.updates(start, ticks), schedule.block
    pieces = block.split(updates)
    whole = np.concatenate([block.pattern if piece is None else piece for piece in pieces])
    np.testing.assert_array_equal(whole, updates)
    assert sum(len(piece) for piece in pieces if piece is not None) < 2 * len(block.pattern)


def test_only_an_even_rhythm_has_a_block():
    assert Schedule(Config(num_envs=16, steps_per_update=4)).block == Block(8, 1, 4)
    assert Schedule(Config(num_envs=16, steps_per_update=5)).block is None


def test_a_host_step_uploads_its_observations_once(monkeypatch):
    given, from_local = [], Placement.from_local
    monkeypatch.setattr(
        Placement, "from_local", lambda own, values: given.extend(values) or from_local(own, values)
    )
    train("CartPole-v1", backend="gymnasium", total_timesteps=200)
    twice = [(step.present is not None, step.ended.any()) for step in given if len(step) > 2]
    assert set(twice) == {(False, False), (True, True)}
