"""One of the two processes of a test in test_hosts.py."""

import sys
from unittest import mock

import gymnasium
import numpy as np

import bdqn_jax as bdqn
from bdqn_jax.loops.seeds import Seeds
from bdqn_jax.runs import states
from tests.tasks import TINY, Sampled, train

if __name__ == "__main__":
    me = int(sys.argv[-1][-1])
    bdqn.connect(sys.argv[2], 2, me)
    train(num_seeds=4, total_timesteps=240, run_dir="seeds")

    grid = {"gamma": [0.9, 0.8, 0.7]}
    cells = bdqn.sweep("DeepSea-5", grid, run_dir="sweep", num_seeds=3, progress=False, **TINY)
    assert [run.summary["finished"] for run in cells] == [True] * 3

    def env():
        return Sampled(gymnasium.spaces.Box(0, 1, (2,)), fault=(lambda *_: 1 / 0) if me else None)

    def fail_on_one(path, arrays, write=states.write):
        if me:
            raise bdqn.BdqnError("Cannot write here.")
        write(path, arrays)

    with mock.patch.object(states, "write", fail_on_one):
        try:
            train(num_seeds=4, total_timesteps=240, run_dir="failing")
        except bdqn.BdqnError as error:
            print(error)

    def save_each_devices_copy(seeds, close=Seeds.close):
        kernel = seeds.groups[0].state.agent.learner.params.heads.kernel
        np.save(f"kernels-{me}.npy", [shard.data for shard in kernel.addressable_shards])
        close(seeds)

    Seeds.close = save_each_devices_copy
    for settings in ({}, {"run_dir": f"only-for-{me}"}):
        try:
            train(env, num_envs=4, **settings)
        except bdqn.BdqnError as error:
            print(error)
