"""The named workloads. They are plain data, so that --help can list them."""

from typing import Any, NamedTuple


class Workload(NamedTuple):
    """Training on an environment, or with `env` None the learner alone, on random batches."""

    env: str | None
    settings: dict[str, Any]
    obs_shape: tuple[int, ...] = ()
    num_actions: int = 0


_SMALL_DQN = {
    "algorithm": "double-dqn",
    "torso": "none",
    "torso_sizes": (),
    "hidden_sizes": (64, 64),
    "dueling": False,
    "n_step": 1,
    "batch_size": 64,
    "num_envs": 16,
    "steps_per_update": 4,
    "loss": "squared",
    "buffer_size": 100_000,
}
_COMPILED = _SMALL_DQN | {"backend": "gymnax"}
_SEEDS = _COMPILED | {"num_envs": 4, "num_seeds": 16}
_NATURE = {"preset": "atari-paper", "optimizer": "adam", "optimizer_eps": 1e-8}
_PARTS: dict[str, dict[str, Any]] = {
    "dqn": {},
    "rnd": {"bonus": "rnd"},
    "noisy": {"noisy_layers": True},
    "ez-greedy": {"dithering": "ez-greedy"},
    "prioritized": {"sampler": "prioritized"},
    "conservative": {"conservatism": 1.0},
    "memory": {"repeat_penalty": 0.05},
}

WORKLOADS: dict[str, Workload] = {
    "update-mlp": Workload(None, _SMALL_DQN, (4,), 2),
    "update-atari": Workload(None, _NATURE, (84, 84), 6),
    **{f"deep-sea-{n}": Workload(f"DeepSea-{n}", {"preset": "bsuite"}) for n in (10, 20, 30, 50)},
    "cartpole-compiled": Workload("CartPole-v1", _COMPILED),
    "cartpole-compiled-small-replay": Workload("CartPole-v1", _COMPILED | {"buffer_size": 2_000}),
    "cartpole-seeds": Workload("CartPole-v1", _SEEDS),
    "cartpole-seeds-small-replay": Workload("CartPole-v1", _SEEDS | {"buffer_size": 2_000}),
    "cartpole-envpool": Workload("CartPole-v1", _SMALL_DQN | {"algorithm": "dqn"}),
    **{
        f"swingup-{name}": Workload("CartpoleSwingup-0", _SMALL_DQN | x)
        for name, x in _PARTS.items()
    },
    "large-table": Workload("DeepSea-300", {"algorithm": "bootstrapped", "preset": "discrete"}),
    "cartpole-quick": Workload("CartPole-v1", {"preset": "quick"}),
    "cartpole-explorer": Workload("CartPole-v1", {}),
    "deep-sea-explorer": Workload("DeepSea-50", {}),
    "minigrid-explorer": Workload("MiniGrid-DoorKey-8x8-v0", {}),
    "pong-dqn": Workload(
        "Pong-v5",
        _NATURE | {"algorithm": "dqn", "learning_starts": 1_000, "buffer_size": 50_000},
    ),
    "pong": Workload("Pong-v5", {"learning_starts": 1_000, "buffer_size": 50_000}),
}

DEFAULT = (
    *("update-mlp", "update-atari", "deep-sea-20", "deep-sea-explorer"),
    *("cartpole-envpool", "pong-dqn"),
)
