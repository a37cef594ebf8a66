"""Results as plain text tables."""

from typing import Any

from bdqn_jax.reports.formats import table


def run(result: Any) -> str:
    """Each seed's outcome, and where the run is; or for a sweep, each cell's."""
    if isinstance(result, list):
        return _sweep(result)
    summary = result.summary
    seeds = [seed | {"tally": None, "exploration": None} for seed in summary["seeds"]]
    return (
        f"{table(seeds)}\n{summary['wall_seconds']:.1f} s in all, "
        f"{summary['steps_per_second']:,.0f} steps/s. Saved in {result.path}"
        + ("" if summary["finished"] else "\nPaused at its time limit. bdqn resume continues it.")
    )


def evaluation(result: Any) -> str:
    """Each seed's scores, and their mean; or for several runs, each one's mean."""
    if isinstance(result, list):
        return table([each | {"seeds": len(each["seeds"])} for each in result])
    rows = [
        {"seed": seed["seed"], "policy": name}
        | scores
        | scores["info"]
        | {"returns": None, "info": None}
        for seed in result["seeds"]
        for name, scores in seed["policies"].items()
    ]
    return (
        f"{table(rows)}\nMean return {result['mean_return']:.5g} in {result['episodes']} episodes"
    )


def bench(result: dict[str, Any]) -> str:
    """The machine, any changed settings, and each workload's figures."""
    facts = result["machine"] | {f"--{name}": value for name, value in result["settings"].items()}
    rows = [{"of": name, "value": value} for name, value in facts.items() if value is not None]
    return f"{table(rows).partition('\n')[2]}\n\n{table(result['results'])}"


def _sweep(runs: list[Any]) -> str:
    def mean(run: Any, name: str) -> float | None:
        values = [seed[name] for seed in run.summary["seeds"]]
        return None if run.failure or None in values else sum(values) / len(values)

    rows = [
        {"env": run.config.env, "label": run.label, "seeds": run.config.num_seeds}
        | {name: mean(run, name) for name in ("recent_return", "eval_return")}
        | {"outcome": "failed" if run.failure else None}
        for run in dict.fromkeys(runs)
    ]
    failures = [
        f"{run.path.name} has failed. {run.failure}" for run in dict.fromkeys(runs) if run.failure
    ]
    return "\n".join([table(rows), *failures, f"Saved in {runs[0].path.parent}"])
