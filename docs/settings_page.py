"""Prints docs/settings.md from the settings' one definition. `make docs` runs it."""

import json
from typing import Any

from bdqn_jax.settings import definitions, presets

INTRODUCTION = """\
# Settings

A setting is spelled `num_heads` in Python and TOML, and `--num-heads` on the command line, where
`--no-dueling` turns a switch off. Numbers may be written as `1e6` or `1_000_000`.

The preset applies first, then the `--config` file, then flags or keywords. Within each, `algorithm`
expands first and explicit settings follow. Without `--preset` the environment
[chooses one](environments.md#presets). A built-in task also sets its length, its evaluations and
its compute budget, under any preset. A default marked * is one that some algorithm, preset or task
replaces. See what a run would get with `bdqn train ENV --show-config`, or `bdqn.resolve_config`.
`help(bdqn.train)` lists the settings too, and a name from Stable-Baselines3 or CleanRL gets a
pointer to ours.

A value that the run would have anyway changes nothing. Any other takes effect, or is refused with
what it needs: `mask_prob` needs the bernoulli mask, for one. `epsilon_steps` is accepted with a
constant epsilon. Unless you give `eval_every`, a short run has 5 evaluations, at least 500 steps
apart, on any preset but those for images.

This page is written by `make docs`.
"""


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    """A section that holds one Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def listed(named: dict[str, dict[str, Any]]) -> list[list[str]]:
    """A row for each named group of settings."""
    return [
        [f"`{name}`", ", ".join(f"`{key}={json.dumps(value)}`" for key, value in group.items())]
        for name, group in named.items()
    ]


if __name__ == "__main__":
    defaults = definitions.Config().as_dict()
    shown = {n: f"`{json.dumps(defaults[n])}`" + "*" * (not presets.is_fixed(n)) for n in defaults}
    sections = [
        *(
            table(
                topic,
                ["Name", "Default", "Meaning"],
                [[f"`{n}`", shown[n], definitions.describe(n)] for n in names],
            )
            for topic, names in definitions.groups().items()
        ),
        table("Algorithms", ["`algorithm`", "Sets"], listed(presets.ALGORITHMS)),
        table("Presets", ["`preset`", "Sets"], listed(presets.PRESETS)),
        table("Offline runs", ["Setting", "Sets"], listed({"offline": presets.OFFLINE})),
    ]
    print(INTRODUCTION, *sections, sep="\n", end="")
