"""A trained ensemble on its own: small, and usable without replay, environment or pickle."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import gymnasium
import jax
import numpy as np

from bdqn_jax import exploration, presets, spaces
from bdqn_jax.config import Config, parse
from bdqn_jax.errors import BdqnError
from bdqn_jax.learner import Learner, LearnerState, Weights
from bdqn_jax.runs import arrays, files
from bdqn_jax.runs.directory import Directory, policy_name
from bdqn_jax.types import Parts, Tree

NETWORK_PARTS = ("torso", "head")
CHECK_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
"""How far, relative to their size, reloaded Q-values may be from the stored ones."""


class Policy:
    """Acts by the heads' vote. `layout` holds the arrays of the task layout it trained on."""

    def __init__(self, learner: Learner, weights: Weights, layout: Sequence[Any] = ()) -> None:
        self.learner, self.weights, self.layout = learner, weights, list(layout)
        self._fields = jax.tree.leaves(learner.space)

    def predict(self, obs: Tree) -> Any:
        """The action for one observation (an int) or for a batch, in the environment's space."""
        action = self._run("vote", obs)
        if _NO_ACTION in action.flat:
            raise BdqnError(
                "The Q-values are not finite. Check that the observation has no NaN, "
                "and lies in the environment's observation space."
            )
        return action if action.ndim else int(action)

    def q_values(self, obs: Tree) -> np.ndarray:
        """Every head's values, priors included: [K, A], or [B, K, A] for a batch."""
        return self._run("q", obs)

    def save(self, path: files.PathLike) -> None:
        """Write one .npz file, for `load_policy`."""
        learner, obs = self.learner, spaces.example(self.learner.space)
        header = {
            "settings": learner.config.as_dict(),
            "space": spaces.to_json(learner.space),
            "actions": [learner.actions.start, learner.actions.stop],
            "modules": [name for name in learner.parts.names if name in NETWORK_PARTS],
        }
        stored = {"weights": self.weights, "layout": self.layout, "obs": obs, "q": self._exact(obs)}
        arrays.write(files.local_path(path), arrays.flatten(stored), header)

    @functools.cached_property
    def _on_device(self) -> list[jax.Array]:
        return jax.device_put(jax.tree.leaves(self.weights))

    def _exact(self, obs: Tree) -> np.ndarray:
        """Q-values that agree across devices. The weights are not kept on the device for this."""
        with jax.default_matmul_precision("highest"):
            return np.asarray(_functions(self.learner)["q"](jax.tree.leaves(self.weights), obs))

    def _run(self, name: str, obs: Tree) -> np.ndarray:
        obs = spaces.conform(self.learner.space, obs)
        leaves = jax.tree.leaves(obs)
        batch = leaves[0].shape[: leaves[0].ndim > len(self._fields[0].shape)]
        for field, leaf in zip(self._fields, leaves, strict=True):
            if leaf.shape != (*batch, *field.shape):
                raise BdqnError(
                    f"This policy takes observations of shape {field.shape}, singly or in a "
                    f"batch; got {leaf.shape}." + " The first axis is the frames." * field.stacked
                )
        return np.asarray(_functions(self.learner)[name](self._on_device, obs))


_NO_ACTION = np.iinfo(np.int32).min
_FUNCTIONS: weakref.WeakKeyDictionary[Learner, dict[str, Any]] = weakref.WeakKeyDictionary()


def _functions(learner: Learner) -> dict[str, Any]:
    """Jitted functions of one observation or a batch, shared by all of a learner's policies."""
    if learner not in _FUNCTIONS:
        ref = weakref.proxy(learner)

        def q(leaves: list[jax.Array], obs: Tree) -> jax.Array:  # A list is quick to dispatch.
            weights = jax.tree.unflatten(jax.tree.structure(ref.weight_shapes), leaves)
            if jax.tree.leaves(obs)[0].ndim > len(jax.tree.leaves(ref.space)[0].shape):
                return ref.q_values(weights, obs)
            return ref.q_values(weights, jax.tree.map(lambda x: x[None], obs))[0]

        @functools.partial(jax.numpy.vectorize, signature="(k,a)->()")
        def vote(values: jax.Array) -> jax.Array:
            action = exploration.vote(values) + ref.actions.start
            return jax.numpy.where(jax.numpy.isfinite(values).all(), action, _NO_ACTION)

        _FUNCTIONS[learner] = {"q": jax.jit(q), "vote": jax.jit(lambda w, obs: vote(q(w, obs)))}
    return _FUNCTIONS[learner]


class StandaloneLearner(Learner):
    """A learner whose states can be turned into policies."""

    def policy(self, state: LearnerState | Weights) -> Policy:
        """The policy of a state."""
        return Policy(self, Weights(state.params, state.prior))


def make_learner(
    observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any], **settings: Any
) -> StandaloneLearner:
    """The learner that training uses, for your own data.

    Takes any setting, and `torso`, `head`, `optimizer`, `mask`, `loss` and `target_rule` as
    Python objects. No preset applies unless you name one. Batches are used as they are given, so
    settings that shape them in training, such as `n_step` and `reward_scale`, do nothing here.
    """
    parts, plain = Parts.split(settings)
    space, actions = spaces.observations(observation_space), spaces.actions(action_space)
    return StandaloneLearner(space, actions, presets.resolve(plain), parts)


def load_policy(
    path: files.PathLike, seed: int | None = None, *, best: bool = False, **objects: Any
) -> Policy:
    """Load a policy file, or from a run directory one seed's last or `best` policy.

    If it was built with your own `torso` or `head`, pass them again.
    """
    path = files.local_path(path)
    if path.is_dir():
        directory = Directory(path)
        seed = chosen_seed(directory.config(), seed)
        path = directory.path / policy_name(seed, "best" if best else "last")
        if not path.exists():
            wait = "been evaluated (see eval_every)" if best else "been saved"
            raise BdqnError(f"{path} does not exist: this run has not yet {wait}.")
    stored, header = arrays.read(path)
    if "modules" not in header:
        raise BdqnError(f"{path} is no policy. Give a run directory, or a file in its policies.")
    parts = Parts.only(objects)
    if missing := [name for name in header["modules"] if name not in parts.names]:
        raise BdqnError(
            f"This policy was built with your own {' and '.join(missing)}. Load it in Python, "
            f"and pass {', '.join(f'{name}=' for name in missing)} again."
        )
    config = Config(**parse(header["settings"]))
    learner = Learner(spaces.from_json(header["space"]), range(*header["actions"]), config, parts)
    return rebuild(learner, stored, path)


def rebuild(learner: Learner, stored: dict[str, np.ndarray], origin: object) -> Policy:
    """A stored policy on `learner`'s network, which must give the Q-values that were stored."""
    like = {"weights": learner.weight_shapes}
    wanted = {name: array.shape for name, array in arrays.flatten(like).items()}
    found = {name: array.shape for name, array in stored.items() if name.startswith("weights.")}
    if not (difference := arrays.mismatch(wanted, found)):
        layout = [array for name, array in stored.items() if name.startswith("layout.")]
        policy = Policy(learner, arrays.unflatten(like, stored)["weights"], layout)
        obs = arrays.unflatten({"obs": learner.space}, stored)["obs"]
        tolerance = CHECK_TOLERANCE[learner.config.compute_dtype] * np.abs(stored["q"]).max()
        if np.allclose(policy._exact(obs), stored["q"], rtol=0, atol=tolerance, equal_nan=True):
            return policy
        difference = "it gives other Q-values for a stored observation"
    raise BdqnError(
        f"The network differs from the one that {origin} was saved with: {difference}. "
        "Pass the same torso and head as in training."
    )


def chosen_seed(config: Config, seed: int | None) -> int:
    """One of a run's seeds; by default the first."""
    if seed is not None and seed not in config.seeds:
        raise BdqnError(f"This run has seeds {config.seeds[0]} to {config.seeds[-1]}, not {seed}.")
    return config.seed if seed is None else seed
