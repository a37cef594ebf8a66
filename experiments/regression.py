"""Why the bootstrap and not dropout? Their uncertainty on the same data, which has a gap."""

from typing import Any

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

import bdqn_jax as bdqn
from experiments.study import Row, Study, distinct, panels, select

POINTS, HEADS, NOISE, GAP = 30, 20, 0.03, (0.6, 0.8)
GRID = np.linspace(0, 1, 201)


def curve(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The response at x under the noise w."""
    return x + np.sin(4 * (x + w)) + np.sin(13 * (x + w)) + w


def data(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Points that are uniform outside the gap."""
    rng, width = np.random.default_rng(seed), GAP[1] - GAP[0]
    x = rng.uniform(0, 1 - width, POINTS)
    x += width * (x > GAP[0])
    return x, curve(x, rng.normal(0, NOISE, POINTS))


def features(x: np.ndarray) -> np.ndarray:
    """x at about unit scale, and a constant, so that fresh ReLUs bend in different places."""
    return np.stack([6 * (x - 0.5), np.ones_like(x)], axis=-1)


def bootstrap(steps: int, **settings: Any) -> Any:
    """Regression is Q-learning with one action and no future."""
    spaces = gymnasium.spaces.Box(-3, 3, (2,)), gymnasium.spaces.Discrete(1)
    learner = bdqn.make_learner(
        *spaces,
        num_heads=HEADS,
        hidden_sizes=(50, 50),
        loss="squared",
        learning_rate=3e-3,
        **settings,
    )

    def samples(key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        key, mask_key = jax.random.split(key)
        mask, zeros = bdqn.masks.classical(mask_key, (POINTS, HEADS)), jnp.zeros(POINTS, int)
        batch = bdqn.Batch(obs=x, action=zeros, reward=y, discount=zeros, next_obs=x, mask=mask)
        state = jax.lax.fori_loop(
            0, steps, lambda _, s: learner.update(s, batch)[0], learner.init(key)
        )
        return learner.q_values(state, features(GRID))[..., 0].T

    return samples


def dropout(steps: int) -> Any:
    """The same layers as one network. Each prediction drops units afresh, as in training."""
    hidden = [[nn.Dense(50), nn.relu, nn.Dropout(0.1, deterministic=False)] for _ in range(2)]
    network, adam = nn.Sequential([*hidden[0], *hidden[1], nn.Dense(1)]), optax.adam(3e-3)

    def predict(params: Any, x: Any, key: jax.Array) -> Any:
        return jnp.ravel(network.apply(params, x, rngs={"dropout": key}))

    def samples(key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        def step(carry: Any, key: jax.Array) -> Any:
            grads = jax.grad(lambda params: jnp.mean((predict(params, x, key) - y) ** 2))(carry[0])
            updates, state = adam.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        keys, params = jax.random.split(key, steps + HEADS), network.init(key, x)
        (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), keys[:steps])
        return jax.vmap(predict, (None, None, 0))(params, features(GRID), keys[steps:])

    return samples


METHODS: dict[str, Any] = {
    "dropout": dropout,
    "bootstrap": bootstrap,
    "bootstrap with priors": lambda steps: bootstrap(steps, prior_scale=3),
}


def fit(method: str, seeds: int, steps: int) -> list[Row]:
    """Fit each seed's data, and measure the band of two deviations against the true mean."""
    draw, rows = jax.jit(METHODS[method](steps)), []
    truth = curve(GRID, np.random.default_rng(0).normal(0, NOISE, (20_000, 1))).mean(axis=0)
    in_gap = np.digitize(GRID, GAP) == 1
    for seed in range(seeds):
        x, y = data(seed)
        samples = np.asarray(draw(jax.random.key(seed), features(x), y))
        half = 2 * samples.std(axis=0, ddof=1)
        covered = abs(samples.mean(axis=0) - truth) <= half
        row = {"seed": seed, "roughness": abs(np.diff(samples, 2)).mean()}
        for name, where in (("in the gap", in_gap), ("at the data", ~in_gap)):
            row |= {
                f"coverage {name}": covered[where].mean(),
                f"width {name}": 2 * half[where].mean(),
            }
        rows.append(row | {"samples": None if seed else samples})
    return rows


def main() -> None:
    """Draw the first dataset, and average the measures over all."""
    study = Study("regression", __doc__)
    size = {"seeds": 2, "steps": 50} if study.quick else {"seeds": 20, "steps": 3_000}
    rows = study.run(fit, [{"method": method} | size for method in METHODS])

    answer, (figure, axes) = [], panels(3)
    for method, panel in zip(distinct(rows, "method"), axes, strict=True):
        samples = np.array(select(rows, "samples", method=method)[0])
        mean, half = samples.mean(axis=0), 2 * samples.std(axis=0, ddof=1)
        panel.axvspan(*GAP, color="0.94")
        panel.fill_between(GRID, mean - half, mean + half, alpha=0.25, lw=0, label="mean ± 2 s.d.")
        panel.plot(GRID, samples[:4].T, color="C0", lw=0.7, label=["samples", "_", "_", "_"])
        panel.plot(GRID, curve(GRID, np.zeros(1)), "k--", lw=1, label="without noise")
        panel.plot(*data(0), "k.", label="data")
        panel.set(title=method, xlabel="x", ylim=(-2, 3.5))
        answer.append({"method": method})
        for measure in [name for name in rows[0] if name.startswith(("cov", "width", "rough"))]:
            value, low, high = bdqn.interval(select(rows, measure, method=method))
            answer[-1][measure] = f"{value:.3f} ({low:.3f} to {high:.3f})"
    axes[0].legend(frameon=False, ncols=2, fontsize="small", loc="upper left")
    study.finish([{k: v for k, v in row.items() if k != "samples"} for row in rows], figure, answer)


if __name__ == "__main__":
    main()
