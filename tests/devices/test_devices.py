import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from bdqn_jax.benchmarks.noise import Noise
from bdqn_jax.envs import registry
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.host import HostLoop
from bdqn_jax.sharding.placement import Placement
from bdqn_jax.types import Parts


def test_on_eight_simulated_devices():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("eight.py")]
    subprocess.run(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, check=True)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_update_and_the_loop_lower_for_accelerators_without_cpu_tricks(platform):
    source = registry.find(Noise((84, 84), 6), {"preset": "atari-paper"})
    loop = CompiledLoop(source, Parts(), Placement())
    learner, replay = loop.agent.learner, loop.agent.replay
    obs, key = jax.ShapeDtypeStruct((8, 84, 84), "uint8"), jax.random.key(0)
    batch = jax.eval_shape(lambda obs: replay.sample(replay.init(obs), key), obs)
    chunk, shapes = loop.functions()["chunk"]
    for function, arguments in [
        (learner.update, (learner.init.eval_shape(key), batch)),
        (chunk, shapes),
    ]:
        text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
        assert "stride = [4, 4]" in text and not re.search("convolution.*21x21x64", text)
        assert "optimization_barrier" not in text and "callback" not in text


@pytest.mark.core
@pytest.mark.parametrize(("env", "count"), [("Pong-v5", 8), ("DeepSea-100", 1), ("Acrobot-v1", 1)])
def test_no_part_of_replay_is_copied_on_one_device(env, count):
    source = registry.find(env, {"buffer_size": 2**20, "num_envs": count})
    loop = (CompiledLoop if source.pure else HostLoop)(source, Parts(), Placement())
    loop.compile(fresh=False)
    for program in loop.programs.values():
        copied = re.findall(r"\[([\d,]+)\]\S* copy\(", program.as_text())
        assert not [shape for shape in copied if max(map(int, shape.split(","))) >= 2**20]
        assert program.memory_analysis().alias_size_in_bytes > 0
