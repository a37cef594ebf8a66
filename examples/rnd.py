"""A bonus: random network distillation draws a single Q-network far along a chain."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import bdqn_jax as bdqn

SIZE = 50
network = nn.Embed(SIZE, 32, embedding_init=nn.initializers.normal(1))
adam = optax.adam(3e-3)


class Distillation(bdqn.Bonus):
    """Pays for the error of a predictor that chases a fixed random network."""

    def init(self, key, sizes):
        target, predictor = (network.init(each, sizes.obs) for each in jax.random.split(key))
        return target, predictor, adam.init(predictor)

    def learn(self, state, key, batch):
        """The bonus is worked out afresh for each batch, so it fades as a state gets familiar."""
        target, predictor, opt_state = state

        def loss(predictor):
            gap = network.apply(predictor, batch.next_obs) - network.apply(target, batch.next_obs)
            errors = jnp.square(gap).mean(axis=1)
            return errors.mean(), errors

        grads, errors = jax.grad(loss, has_aux=True)(predictor)
        updates, opt_state = adam.update(grads, opt_state)
        # A new state's error is about 2. Counted from there, an untried action's 0 looks best.
        return (target, optax.apply_updates(predictor, updates), opt_state), errors / 2 - 1


def states_seen(**settings):
    """How much of the chain each seed reached. Which action leads on differs in every state."""
    run = bdqn.train(
        f"Chain-{SIZE}",
        env_args={"features": "one-hot", "shuffle_actions": True},
        preset="chain",
        algorithm="double-dqn",
        epsilon_start=0.1,
        epsilon_end=0.1,
        total_timesteps=25_000,
        num_seeds=8,
        progress=False,
        **settings,
    )
    return np.array([np.count_nonzero(visits) for visits in run.visits.values()])


without, with_bonus = states_seen(), states_seen(bonus=Distillation())
print(f"States reached: {without} without the bonus, {with_bonus} with it.")
assert with_bonus.mean() > 1.3 * without.mean()
