"""Tests that need 8 simulated devices. test_devices.py runs them in a process of their own."""

import chex
import jax
import numpy as np
import pytest

import bdqn_jax as bdqn
from bdqn_jax.benchmarks import limits
from bdqn_jax.benchmarks.noise import Noise
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.settings import build
from bdqn_jax.settings.recipe import Parts
from tests.tasks import TINY, assert_same_run, assert_same_weights, loop_of, train
from tests.test_components import STATEFUL

IMAGES = {"preset": "pixels", "torso_sizes": 640, "buffer_size": 80_000, "optimizer_eps": 1e-3}
IMAGES["total_timesteps"] = IMAGES["buffer_size"]


def compiled(env, placement, **settings):
    loop = loop_of(env, placement, **TINY | {"num_envs": 8} | settings)
    loop.compile(fresh=True)
    return loop


def row(tree, *index):
    return jax.tree.map(lambda x: np.array(x)[index], tree)


@pytest.fixture(scope="module")
def data_parallel():
    return compiled(Noise((32, 32), 3), Placement(shards=8), mask="poisson", **IMAGES)


@pytest.mark.parametrize("images", [True, False])
def test_a_sharded_update_equals_one_device_on_the_same_global_batch(data_parallel, images):
    loop = data_parallel if images else compiled("DeepSea-5", Placement(shards=8), mask="poisson")
    group = loop.start(range(1), loop.init(range(1)), 0, [])
    group.advance(np.ones(9, np.int32), 0, [0])
    before = row(group.state.agent, 0)
    group.advance(np.ones(1, np.int32), 9, [0])
    after = row(group.state, 0)

    key = jax.random.split(jax.random.split(jax.random.split(before.key, 10)[0], 4)[0], 3)[1]
    sample = jax.jit(loop.agent.components(before.numbers).replay._share.sample)
    parts = [
        sample(row(after.agent.replay, shard), own, 0.0).batch
        for shard, own in enumerate(jax.random.split(key, 8))
    ]
    batch = jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
    batch = batch._replace(reward=batch.reward[:, None] + 0 * batch.mask)
    assert len(np.unique(batch.obs, axis=0)) > 3 and len(np.unique(batch.mask)) > 2
    learner = build.Builder(loop.recipe, Parts()).learner()
    start = before.learner._replace(statistics=after.agent.learner.statistics)
    expected, metrics = jax.jit(learner.update)(start, batch)
    chex.assert_trees_all_close(after.agent.learner, expected, atol=1e-6, rtol=1e-4)
    assert after.metrics.loss == pytest.approx(float(metrics.loss), rel=1e-5)
    moments = jax.tree.leaves(group.state.agent.learner.opt_state)
    largest = max(moments, key=lambda array: array.size)
    assert largest.addressable_shards[0].data.size == largest.size // (8 if images else 1)


def test_replay_is_never_gathered_or_copied_and_the_host_is_never_called(data_parallel):
    program, shapes = data_parallel.programs["chunk"], data_parallel.shapes
    text, frames = program.as_text(), shapes.agent.replay.storage.frames.size // 8
    parameters = 4 * sum(x.size for x in jax.tree.leaves(shapes.agent.learner.params))
    assert parameters < limits.bytes_sent(text, 8) < 2.7 * parameters < frames
    assert not [line for line in text.splitlines() if " all-gather(" in line and "u8[" in line]
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < frames < memory.alias_size_in_bytes
    assert not any(word in text for word in ("callback", "infeed", "outfeed"))


def test_spread_seeds_do_not_communicate():
    loop = compiled("DeepSea-5", Placement(16, 8), num_seeds=16)
    assert limits.collectives(loop.programs["chunk"].as_text()) == []


@pytest.mark.parametrize("env", ["DeepSea-5", "CartPole-v1"])
def test_each_spread_seed_matches_that_seed_alone_over_100_updates(env):
    spread = train(env, num_seeds=8, total_timesteps=240, eval_every=0)
    alone = train(env, seed=5, total_timesteps=240, eval_every=0)
    assert "seeds spread over 8" in spread.summary["placement"] and alone.summary["updates"] == 100
    np.testing.assert_array_equal(spread.returns(5), alone.returns(5))
    chex.assert_trees_all_close(spread.policy(5).weights, alone.policy(5).weights, atol=1e-5)


def test_a_data_parallel_run_with_stateful_components_resumes_exactly(tmp_path):
    whole = train(num_envs=8, parallel="data", **STATEFUL)
    assert "data-parallel" in whole.summary["placement"]
    train(num_envs=8, parallel="data", total_timesteps=320, run_dir=tmp_path, **STATEFUL)
    resumed = bdqn.resume(tmp_path, total_timesteps=600, progress=False, **STATEFUL)
    np.testing.assert_array_equal(resumed.episodes, whole.episodes)
    assert_same_weights(resumed.policy(), whole.policy())
    assert np.sum(resumed.probes[-1]["value"]["bonus"]) == 600


def test_the_default_agent_explores_data_parallel():
    sizes = {"num_envs": 8, "torso_sizes": 8, "hidden_sizes": (), "total_timesteps": 1_200}
    run = train("DeepSea-8", algorithm="explorer", parallel="data", eval_every=1_200, **sizes)
    assert "data-parallel" in run.summary["placement"] and run.solved_at()


def test_the_baselines_run_data_parallel_on_the_host_loop():
    settings = {"bonus": "rnd", "sampler": "prioritized", "dithering": "ez-greedy"}
    settings["parallel"] = "data"
    run = train("CartPole-v1", num_envs=8, total_timesteps=160, noisy_layers=True, **settings)
    assert "data-parallel" in run.summary["placement"] and np.isfinite(run.values["value"]).all()


@pytest.mark.parametrize(("batch_size", "shards"), [(64, 1), (2_040, 1), (2_048, 8)])
def test_only_a_large_seed_is_spread_unasked(batch_size, shards):
    assert Placement.choose(bdqn.Config(num_envs=16, batch_size=batch_size)).shards == shards


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": "data", "num_envs": 8, "batch_size": 30}, r"batch_size \(30\) cannot be"),
        ({"parallel": "data"}, r"num_envs \(2\) cannot be divided among 8"),
        ({"parallel": "seeds", "num_seeds": 3}, r"num_seeds \(3\) cannot be"),
        ({"num_seeds": 8, "seeds_per_call": 4}, "multiple of the 8"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(settings, message):
    with pytest.raises(bdqn.BdqnError, match=message):
        train(**settings)


def test_bench_measures_scaling():
    plain = {"hidden_sizes": 64, "normalize_observations": False}
    rows = bdqn.bench("update-mlp", scaling=True, seconds=0.02, **plain)["results"]
    sizes = [(row["devices"], row["batch"]) for row in rows]
    assert sizes == [(1, 64), (2, 128), (4, 256), (8, 512), (2, 64), (4, 64), (8, 64)]
    gradient = 4 * (5 * 64 + 65 * 2)
    assert rows[3]["sent_mb_per_update"] == pytest.approx(2 * 7 / 8 * gradient / 1e6, rel=0.05)


def test_a_sweep_spreads_over_the_devices_and_its_cells_resume_on_one(tmp_path):
    grid, settings = {"gamma": [0.9, 0.8, 0.7]}, TINY | {"num_seeds": 3, "total_timesteps": 400}
    runs = bdqn.sweep("DeepSea-5", grid, run_dir=tmp_path, **settings)
    assert "spread over 8" in runs[0].summary["placement"]
    alone = train(num_seeds=3, gamma=0.7, parallel="none")
    assert_same_run(bdqn.resume(runs[2].save(tmp_path / "copy"), total_timesteps=600), alone, False)
    assert_same_run(bdqn.resume(tmp_path, total_timesteps=600)[2], alone, exactly=False)
