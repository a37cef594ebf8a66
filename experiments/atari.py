"""Does it carry over to pixels? Bootstrapped against Double DQN, at equal settings."""

import numpy as np

import bdqn_jax as bdqn
from experiments.study import Row, Study, band, distinct, panels, select

POINTS = 20


def main() -> None:
    """Train both algorithms on each game, and evaluate the vote and each head."""
    study = Study(
        "atari",
        __doc__,
        games={"nargs": "+", "default": ["Pong", "Freeway", "Breakout"]},
        steps={"type": float, "default": 250_000},
        seeds={"type": int, "default": 1},
        preset={"default": "atari"},
        episodes={"type": int, "default": 2, "help": "Evaluation games for each policy."},
    )
    chosen = study.arguments

    def play(game: str, algorithm: str, episodes: int, **settings: object) -> list[Row]:
        folder = study.folder(game, algorithm, settings)
        run = bdqn.train(
            f"{game}-v5", algorithm=algorithm, run_dir=folder, resume=True, eval_every=0, **settings
        )
        rows = []
        for result in bdqn.evaluate(run, episodes=episodes, per_head=run.config.num_heads > 1)[
            "seeds"
        ]:
            own = run.episodes[run.episodes["seed"] == result["seed"]]
            for step in np.linspace(0, run.summary["steps"], POINTS + 1)[1:]:
                recent = own["return"][own["step"] <= step][-20:]
                score = recent.mean() if len(recent) else np.nan
                rows.append(
                    {"seed": result["seed"], "policy": "training", "step": step, "score": score}
                )
            for policy, scores in result["policies"].items():
                rows.append(
                    {"seed": result["seed"], "policy": policy, "score": scores["mean_return"]}
                )
        return rows

    settings = {"preset": chosen.preset, "total_timesteps": chosen.steps, "num_seeds": chosen.seeds}
    if study.quick:
        settings |= {
            "total_timesteps": 200,
            "num_envs": 2,
            "learning_starts": 100,
            "buffer_size": 200,
        }
        settings |= {"max_episode_steps": 20}
    cases = [
        {"game": game, "algorithm": algorithm, "episodes": chosen.episodes} | settings
        for algorithm in ("bootstrapped", "double-dqn")
        for game in chosen.games[: 1 if study.quick else None]
    ]
    rows = study.run(play, cases)

    games, answer = distinct(rows, "game"), []
    figure, axes = panels(min(3, len(games)), -(-len(games) // 3))
    for game, panel in zip(games, axes, strict=False):
        for algorithm in distinct(rows, "algorithm"):
            own = [row for row in rows if (row["game"], row["algorithm"]) == (game, algorithm)]
            curves = np.reshape(select(own, "score", policy="training"), (-1, POINTS))
            band(panel, distinct(own, "step", policy="training"), curves, algorithm)
            means = {
                policy: np.mean(select(own, "score", policy=policy))
                for policy in distinct(own, "policy")
            }
            heads = [score for policy, score in means.items() if policy.startswith("head")]
            answer.append(
                {
                    "game": game,
                    "algorithm": algorithm,
                    "last 20 games": curves[:, -1].mean(),
                    "vote": means["vote"],
                }
                | (
                    {"mean head": np.mean(heads), "worst head": min(heads), "best head": max(heads)}
                    if heads
                    else {}
                )
            )
        panel.set(title=game, xlabel="steps", ylabel="score, mean of 20 training games", xlim=0)
        panel.ticklabel_format(axis="x", scilimits=(0, 0))
    axes[0].legend(frameon=False)
    study.finish(rows, figure, answer)


if __name__ == "__main__":
    main()
