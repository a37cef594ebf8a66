"""One of the two processes of a test in test_hosts.py."""

import sys

import gymnasium
import numpy as np

import bdqn_jax as bdqn
from bdqn_jax.training.fleet import Fleet
from tests.tasks import Sampled, train

if __name__ == "__main__":
    me = int(sys.argv[-1][-1])
    bdqn.connect(sys.argv[2], 2, me)
    train(num_seeds=4, total_timesteps=240, run_dir="seeds")

    def env():
        return Sampled(gymnasium.spaces.Box(0, 1, (2,)), fault=(lambda *_: 1 / 0) if me else None)

    def save_each_devices_copy(fleet, close=Fleet.close):
        kernel = fleet.states[0].student.learner.params.heads.kernel
        np.save(f"kernels-{me}.npy", [shard.data for shard in kernel.addressable_shards])
        close(fleet)

    Fleet.close = save_each_devices_copy
    for settings in ({}, {"run_dir": f"only-for-{me}"}):
        try:
            train(env, num_envs=4, **settings)
        except bdqn.BdqnError as error:
            print(error)
