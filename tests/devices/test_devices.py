import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from bdqn_jax.benchmarks.noise import Noise
from tests.tasks import loop_of, on_cpus


def test_on_eight_simulated_devices():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("eight.py")]
    subprocess.run(command, env=on_cpus(8), check=True)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_update_and_the_loop_lower_for_accelerators_without_cpu_tricks(platform):
    loop = loop_of(Noise((84, 84), 6), preset="atari-paper")
    state = jax.eval_shape(loop.agent.init, jax.random.PRNGKey(0), loop.agent.numbers)
    for function, arguments in [(jax.jit(loop.agent.learn), (state,)), loop.functions()["chunk"]]:
        text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
        assert "stride = [4, 4]" in text and not re.search("convolution.*21x21x64", text)
        assert "optimization_barrier" not in text and "callback" not in text


@pytest.mark.core
@pytest.mark.parametrize(
    ("env", "count", "sampler"),
    [
        ("Pong-v5", 8, "uniform"),
        ("DeepSea-100", 1, "uniform"),
        ("Acrobot-v1", 1, "prioritized"),
        ("Chain-9", 4, "prioritized"),
    ],
)
def test_no_part_of_replay_is_copied_on_one_device(env, count, sampler):
    loop = loop_of(env, buffer_size=2**20, num_envs=count, sampler=sampler)
    loop.compile(fresh=False)
    for name, program in loop.programs.items():
        copied = re.findall(r"\[([\d,]+)\]\S* copy\(", program.as_text())
        assert not [shape for shape in copied if max(map(int, shape.split(","))) >= 2**16]
        assert program.memory_analysis().alias_size_in_bytes > 0 or name in ("join", "split")
