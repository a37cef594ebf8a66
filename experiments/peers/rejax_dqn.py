"""Steps a second of rejax's Double DQN on gymnax's CartPole, over all seeds, with no evaluation."""

from typing import Any

import jax
from timing import SETTINGS, report

CORES, SEEDS, STEPS = SETTINGS.get("cores", 1), SETTINGS["seeds"], 2_048
jax.config.update("jax_num_cpu_devices", CORES)

import rejax  # noqa: E402

dqn = rejax.DQN.create(
    env="CartPole-v1",
    agent_kwargs={"activation": "relu"},
    num_envs=SETTINGS["envs"],
    num_epochs=SETTINGS["envs"] // 4,
    batch_size=64,
    buffer_size=SETTINGS["replay"],
    fill_buffer=1_000,
    target_update_freq=400,
    learning_rate=1e-3,
)
state: Any = jax.vmap(dqn.init_state)(jax.random.split(jax.random.PRNGKey(0), SEEDS))


def advance(one: Any) -> Any:
    """The body of rejax's own `train`."""
    return jax.lax.fori_loop(0, STEPS // SETTINGS["envs"], lambda _, s: dqn.train_iteration(s), one)


if SEEDS == 1:
    state, each = jax.tree.map(lambda x: x[0], state), advance
else:
    mesh, spread = jax.sharding.Mesh(jax.devices(), "seeds"), jax.P("seeds")
    each = jax.shard_map(
        jax.vmap(advance), mesh=mesh, in_specs=spread, out_specs=spread, check_vma=False
    )
call = jax.jit(each, compiler_options=SETTINGS["compiler_options"])


def chunk() -> int:
    """Train every seed for a while."""
    global state
    state = jax.block_until_ready(call(state))
    return SEEDS * STEPS


chunk()  # The state's types settle in the first call, so the second may compile again.
report(chunk)
