"""Does it carry over to pixels? Bootstrapped against Double DQN, at equal settings."""

import numpy as np

import bdqn_jax as bdqn
from experiments.study import Study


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
    settings = {"preset": chosen.preset, "total_timesteps": chosen.steps, "num_seeds": chosen.seeds}
    if study.quick:
        settings |= {"total_timesteps": 200, "num_envs": 2, "max_episode_steps": 20}
        settings |= {"learning_starts": 100, "buffer_size": 200}
    games = [f"{game}-v5" for game in chosen.games[: 1 if study.quick else None]]
    runs = study.sweep(
        games, {"algorithm": ["bootstrapped", "double-dqn"]}, eval_every=0, **settings
    )

    rows, answer = [], []
    for run in runs:
        result = bdqn.evaluate(run, episodes=chosen.episodes, per_head=run.config.num_heads > 1)
        own, scores = {"game": run.config.env, "algorithm": run.label}, {}
        for each in result["seeds"]:
            found = {name: x["mean_return"] for name, x in each["policies"].items()}
            for name, score in (
                found | {"training": run.returns(each["seed"])[-20:].mean()}
            ).items():
                rows.append(own | {"seed": each["seed"], "policy": name, "score": score})
                scores.setdefault(name, []).append(score)
        own |= {
            "last 20 games": np.mean(scores.pop("training")),
            "vote": np.mean(scores.pop("vote")),
        }
        if heads := [np.mean(each) for each in scores.values()]:
            own |= {"worst head": min(heads), "mean head": np.mean(heads), "best head": max(heads)}
        answer.append(own)
    study.finish(rows, bdqn.plot(runs), answer)


if __name__ == "__main__":
    main()
