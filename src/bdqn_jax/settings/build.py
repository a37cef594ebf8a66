"""The one place that builds an agent from settings."""

import dataclasses
from functools import partial
from types import SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
import optax

from bdqn_jax.core import actors, exploration, lookup, losses, masks, optimizers
from bdqn_jax.core.acting import Acting
from bdqn_jax.core.agent import Agent, Components, Numbers
from bdqn_jax.core.bonuses import Bonus, RandomNetworkDistillation
from bdqn_jax.core.cells import Cells
from bdqn_jax.core.elements import Elements
from bdqn_jax.core.explorer import Explorer
from bdqn_jax.core.exploring import Exploring
from bdqn_jax.core.faults import Fault
from bdqn_jax.core.learner import Learner
from bdqn_jax.core.objectives import Conservative, Objective
from bdqn_jax.core.planner import BLOCK, Planner
from bdqn_jax.core.priors import Prior
from bdqn_jax.core.recall import Recall
from bdqn_jax.core.rewards import Rewards
from bdqn_jax.core.values import QFunction
from bdqn_jax.errors import BdqnError
from bdqn_jax.networks.encoding import Encoder
from bdqn_jax.networks.ensemble import Ensemble
from bdqn_jax.networks.modules import CONVOLUTIONS, MLP, ConvNet
from bdqn_jax.replay import Replay, samplers
from bdqn_jax.replay.storage import Storage
from bdqn_jax.settings import contracts, effects
from bdqn_jax.settings.definitions import Config
from bdqn_jax.settings.recipe import Parts, Recipe
from bdqn_jax.spaces import observations

NUMBERS = (
    *("gamma", "learning_rate", "optimizer_eps", "reward_scale", "mask_prob", "ucb_lambda"),
    *("optimism", "temperature", "repeat_exponent", "bonus_scale", "bonus_rate"),
    *("priority_exponent", "importance_exponent", "importance_steps"),
    *("planned_share", "novelty_share", "novelty_gamma", "cell_rate"),
)
"""The settings that are data in an agent's state, where they have an effect."""
SWITCHES = (
    *(("prior_scale",), ("input_rate",), ("max_grad_norm",), ("repeat_penalty",)),
    *(("reward_noise", "relative_noise"), ("epsilon_start", "epsilon_end"), ("averaging",)),
    *(("conservatism",), ("action_gap",)),
)
"""These too, unless all of a group are 0. The agent then lacks their feature."""
SCHEDULE = (
    *("total_timesteps", "steps_per_update", "learning_starts", "time_limit"),
    *("eval_every", "log_every", "checkpoint_every"),
)
"""The settings that say what happens at each tick."""
_OUTSIDE_PROGRAMS = (
    *("preset", "algorithm", "label", "seed", "num_seeds", "init_from", "dataset"),
    *("stop_when_solved", "epsilon_steps", *SCHEDULE),
)
RND_FEATURES = 64
MAX_CELLS, MAX_CELL_ACTIONS = 2**16, 2**19


def numbers(config: Config) -> Numbers:
    """The numbers of an agent with these settings."""
    used = [name for each in SWITCHES if any(getattr(config, k) for k in each) for name in each]
    names = [*NUMBERS, *used, *["epsilon_steps"] * ("epsilon_end" in used)]
    return {k: getattr(config, k) for k in names if not effects.lacking(k, vars(config), {})}


def structure(recipe: Recipe) -> str:
    """A text that recipes share if the same compiled programs serve them."""
    free = dict.fromkeys(_OUTSIDE_PROGRAMS) | dict.fromkeys(numbers(recipe.config), "data")
    return repr(
        (vars(recipe.config) | free, recipe.spaces, recipe.replaces_time_limit, recipe.replay_room)
    )


def fatal_faults(parts: Parts) -> int:
    """The faults that end a run. A user's optimiser may skip a step whose loss is not finite."""
    return ~Fault.LOSS if parts.optimizer else ~Fault(0)


def agent(recipe: Recipe, parts: Parts, replay_room: int | None = None) -> Agent:
    """The agent that a recipe describes. What the user wrote is checked as it is first traced."""
    builder = partial(Builder, recipe, contracts.checked(parts))
    own = numbers(recipe.config)
    return Agent(recipe.sizes, own, lambda n: builder(n).components(replay_room))


class Builder:
    """Makes each part. Settings decide what there is, and `numbers` may replace their values."""

    def __init__(self, recipe: Recipe, parts: Parts, numbers: Numbers | None = None) -> None:
        self.recipe, self.config, self.parts = recipe, recipe.config, parts
        self.values = SimpleNamespace(**vars(recipe.config) | (numbers or {}))

    def components(self, replay_room: int | None = None) -> Components:
        """All that an agent is made of. Replay holds `buffer_size` steps, unless given less."""
        config, values, learner = self.config, self.values, self.learner()
        noisy = bool(config.reward_noise or config.relative_noise) and config.num_heads > 1
        storage = Storage(
            self.recipe.spaces,
            num_envs=config.num_envs,
            buffer_size=replay_room or config.buffer_size,
            num_heads=config.num_heads,
            frame_stack=config.frame_stack,
            n_step=config.n_step,
            gamma=values.gamma,
            rewards_by_head=noisy,
            cell_levels=learner.q.cells.fine_levels if learner.q.cells else 0,
            num_recalled=learner.q.network.num_flags,
        )
        epsilon = actors.Epsilon(values.epsilon_start, values.epsilon_end, values.epsilon_steps)
        noise = config.num_heads * noisy, values.reward_noise, values.relative_noise
        return Components(
            acting=self.acting(learner.q, self.actor(), epsilon),
            bonus=self.bonus(),
            bonus_scale=values.bonus_scale,
            rewards=Rewards(config.clip_rewards, values.reward_scale, *noise),
            mask=self.mask(),
            replay=Replay(storage, self.sampler(), config.batch_size, values.novelty_gamma),
            learner=learner,
            explorer=self._explorer(learner.q),
        )

    def q_function(self) -> QFunction:
        """The network and its priors."""
        network = self._network(self.config.num_heads)
        cells = self._cells(network.encoder) if self.config.explorer else None
        has_unit = self.config.normalize_rewards and not self.config.clip_rewards
        q = QFunction(network, None, cells, has_unit, self._recall)
        if not self.config.prior_scale:
            return q
        kind = lookup.TabulatedPrior if network.looks_up else Prior
        standardize = self.recipe.standardize if self.config.standardize_priors else None
        return dataclasses.replace(q, prior=kind(network, self.values.prior_scale, standardize))

    def learner(self) -> Learner:
        """The update."""
        config, parts, q = self.config, self.parts, self.q_function()
        rules: dict[str, losses.TargetRule] = {
            "double": losses.double,
            "plain": losses.plain,
            "optimistic": partial(losses.optimistic, **self._hope),
        }
        objective = parts.objective or Objective()
        if config.conservatism:
            objective = Conservative(objective, self.values.conservatism)
        return Learner(
            q,
            optimizer=self._optimizer(q.network),
            objective=objective,
            loss=parts.loss or losses.LOSSES[config.loss],
            target_rule=parts.target_rule or rules[config.target_rule],
            gamma=self.values.gamma,
            target_period=config.target_period,
            averaging=self.values.averaging if config.averaging else None,
            action_gap=self.values.action_gap if config.action_gap else None,
        )

    def mask(self) -> masks.Mask:
        """The distribution of the heads' weights."""
        named: dict[str, masks.Mask] = {
            "bernoulli": partial(masks.bernoulli, prob=self.values.mask_prob),
            "double-or-nothing": masks.double_or_nothing,
            "ones": masks.ones,
            "poisson": masks.poisson,
            "exponential": masks.exponential,
        }
        return self.parts.mask or named[self.config.mask]

    def acting_rule(self) -> exploration.ActingRule:
        """How the heads' values become an action."""
        named: dict[str, exploration.ActingRule] = {
            "bootstrapped": exploration.bootstrapped,
            "thompson": exploration.thompson,
            "vote": exploration.majority,
            "greedy": exploration.greedy,
            "ucb": partial(exploration.ucb, weight=self.values.ucb_lambda),
            "optimistic": partial(exploration.optimistic, **self._hope),
            "proportional": exploration.proportional,
            "softmax": partial(exploration.softmax, temperature=self.values.temperature),
        }
        return self.parts.acting or named[self.config.acting]

    def actor(self) -> actors.Actor:
        """The acting rule, with any random actions and the explorer around it."""
        config = self.config
        actor: actors.Actor = actors.OneHead(self.acting_rule())
        if self.parts.actor:
            return self.parts.actor
        if (config.epsilon_start or config.epsilon_end) and config.dithering == "ez-greedy":
            actor = actors.EZGreedy(actor, self.values.repeat_exponent)
        elif config.epsilon_start or config.epsilon_end:
            actor = actors.EpsilonGreedy(actor)
        return Exploring(actor) if config.explorer else actor

    def acting(
        self, q: QFunction, actor: actors.Actor, epsilon: actors.Epsilon, is_noisy: bool = True
    ) -> Acting:
        """An actor's way from frames to actions."""
        penalty = self.values.repeat_penalty if self.config.repeat_penalty else None
        return Acting(q, actor, epsilon, self.config.frame_stack, is_noisy, penalty)

    def sampler(self) -> samplers.Sampler:
        """How batches are drawn."""
        config, values = self.config, self.values
        if self.parts.sampler:
            return self.parts.sampler
        if config.sampler == "prioritized":
            beta = values.importance_exponent, values.importance_steps
            return samplers.Prioritized(values.priority_exponent, *beta)
        return (
            samplers.Recent(config.recent_fraction)
            if config.recent_fraction
            else samplers.Sampler()
        )

    def bonus(self) -> Bonus:
        """The reward for novelty. The predictor has a layer more than its target."""
        if self.parts.bonus or self.config.bonus == "none":
            return self.parts.bonus or Bonus()
        space = jax.tree.map(
            partial(dataclasses.replace, origin=()), self.recipe.spaces.observation
        )
        convolutions = CONVOLUTIONS.get(self._torso_kind)

        def network(*sizes: int) -> nn.Module:
            front = [ConvNet(convolutions)] if convolutions else []
            return nn.Sequential([*front, MLP(sizes, RND_FEATURES)])

        return RandomNetworkDistillation(
            Encoder(space, keeps_images=bool(convolutions)),
            target=network(*[RND_FEATURES] * (not convolutions)),
            predictor=network(*[RND_FEATURES] * (2 - bool(convolutions))),
            frame_stack=self.config.frame_stack,
            gamma=self.values.gamma,
            learning_rate=self.values.bonus_rate,
        )

    def _cells(self, encoder: Encoder) -> Cells:
        """There is no room for more exact cells than replay or the space could hold."""
        space, actions = self.recipe.spaces.observation, self.recipe.spaces.actions.count
        most = min(MAX_CELLS, MAX_CELL_ACTIONS // actions, 2 * self.config.buffer_size)
        most = min(most, space.sizes[0] + 1) if observations.is_index(space) else most
        return Cells(dataclasses.replace(encoder, space=space), -(-most // BLOCK) * BLOCK)

    def _explorer(self, q: QFunction) -> Explorer | None:
        """Novelty's value is learned by the heads' update, in a network like one of theirs."""
        if q.cells is None:
            return None
        values, network = self.values, self._network(num_heads=1)
        learner = Learner(
            *(QFunction(network), self._optimizer(network), Objective()),
            *(losses.LOSSES["squared"], losses.plain, values.novelty_gamma),
            target_period=self.config.target_period,
            action_gap=values.action_gap if self.config.action_gap else None,
        )
        space, count = self.recipe.spaces.observation, network.num_actions
        counted = self.config.count_elements and any(map(Elements.counts, jax.tree.leaves(space)))
        return Explorer(
            *(q.cells, Elements(space, count) if counted else None, Planner(q.cells, count)),
            *(learner, values.planned_share, values.novelty_share, values.cell_rate),
        )

    @property
    def _recall(self) -> Recall | None:
        spaces = self.recipe.spaces
        facts = effects.facts_of(spaces.observation)
        if self.config.recall and not effects.lacking("recall", vars(self.config), facts):
            return Recall(spaces.observation, spaces.actions.count)
        return None

    @property
    def _hope(self) -> dict[str, Any]:
        return {"optimism": self.values.optimism, "prior_scale": self.values.prior_scale}

    @property
    def _torso_kind(self) -> str:
        if self.config.torso != "auto":
            return self.config.torso
        if any(field.is_image for field in jax.tree.leaves(self.recipe.spaces.observation)):
            return "nature"
        return "mlp" if self.config.torso_sizes else "none"

    def _network(self, num_heads: int) -> Ensemble:
        config, parts, kind = self.config, self.parts, self._torso_kind
        space = observations.stack(self.recipe.spaces.observation, config.frame_stack)
        keeps_images = parts.torso is not None or kind in CONVOLUTIONS
        encoder = Encoder(space, keeps_images, config.normalize_observations, config.byte_scale)
        dense: dict[str, Any] = {"dtype": config.compute_dtype, "noisy": config.noisy_layers}
        torso = parts.torso
        if torso is None and kind == "mlp":
            looks_up = observations.is_index(space) and not config.noisy_layers
            torso = MLP(
                config.torso_sizes, premultiplied=looks_up, layer_norm=config.layer_norm, **dense
            )
        elif torso is None and kind in CONVOLUTIONS:
            if not encoder.images:
                raise BdqnError(
                    f"The {kind} torso is convolutional, but the observation is no image. "
                    "Choose torso mlp or none, or another preset."
                )
            torso = ConvNet(
                CONVOLUTIONS[kind], config.torso_sizes, layer_norm=config.layer_norm, **dense
            )
        count = self.recipe.spaces.actions.count
        head = parts.head or MLP(
            config.hidden_sizes,
            count,
            config.dueling,
            premultiplied=not config.noisy_layers,
            activation=config.activation,
            **dense,
        )
        return Ensemble(
            encoder, torso, head, num_heads, count, self._recall.size if self._recall else 0
        )

    def _optimizer(self, network: Ensemble) -> optimizers.Optimizer:
        config, values, parts = self.config, self.values, self.parts
        clip = values.max_grad_norm if config.max_grad_norm else None
        if parts.optimizer:
            return optimizers.Optimizer(network, parts.optimizer, clip)
        rate, eps = values.learning_rate, values.optimizer_eps
        named = optax.adam(rate, *lookup.ADAM_DECAYS, eps=eps)
        if config.optimizer == "rmsprop":
            named = optax.rmsprop(rate, decay=0.95, eps=eps, centered=True)
        # A norm is of the dense gradient, and a user's objective may reach any row.
        by_row = network.looks_up and clip is None and not parts.objective
        if config.input_rate:
            if network.torso is not None or parts.head or config.noisy_layers:
                raise BdqnError(
                    "input_rate is for plain built-in heads without a torso. Set it to 0."
                )
            kind = lookup.RowInputSteps if by_row else optimizers.InputSteps
            return kind(network, named, clip, values.input_rate)
        if by_row and config.optimizer != "rmsprop":
            adam = lookup.RowAdam if config.optimizer == "adam" else lookup.SparseAdam
            return adam(network, named, clip, rate, eps)
        return optimizers.Optimizer(network, named, clip)
