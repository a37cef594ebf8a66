"""The command line's grammar. The settings' flags are generated from `Config`."""

import argparse
import importlib.metadata
import json
import re
import textwrap
from typing import Any, NoReturn

from bdqn_jax.benchmarks.workloads import WORKLOADS
from bdqn_jax.cli import grids
from bdqn_jax.errors import suggestion
from bdqn_jax.settings import aliases, definitions, presets
from bdqn_jax.settings.arguments import Arguments

_EXAMPLES = {
    "train": """\
  bdqn train CartPole-v1                     the default agent, with no tuning
  bdqn train DeepSea-20 --algorithm bootstrapped --num-seeds 4
  bdqn train my_module:MyEnv-v0 --run-dir runs/mine --resume
  bdqn train CartPole-v1 --init-from runs/earlier --dataset logged.npz
  bdqn train Pong-v5 --show-config           every setting that this run would get""",
    "sweep": """\
  bdqn sweep DeepSea-20 --grid learning_rate=3e-4,1e-3 gamma=0.99,0.995 --num-seeds 3
  bdqn sweep CartPole-v1 Acrobot-v1 --grid algorithm=explorer,dqn --run-dir runs/two
  bdqn sweep Chain-20 --grid 'hidden_sizes=[16],[64,64]' env_args.shuffle_actions=true,false""",
    "plot": """\
  bdqn plot runs/two --output curves.pdf
  bdqn plot runs/two --metric is_success --source evaluation --x seconds
  bdqn plot runs/two --kind heatmap --by area""",
    "compare": """\
  bdqn compare runs/two --format latex
  bdqn compare runs/a runs/b --by steps --threshold 475""",
}
_TASKS = """\
built-in tasks:
  DeepSea-N           only one of 2^N paths pays
  Chain-N             a large reward at the far end, and a small one at hand
  CartpoleSwingup-N   a sparse swing-up, from level 0 to 19
  Any envpool or gymnasium id will do too, such as Pong-v5, and so will Breakout-MinAtar."""


class _Parser(argparse.ArgumentParser):
    """Leaves out what was not typed, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        options |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**options, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        self.exit(
            2,
            f"bdqn: {message.rstrip('.?')}{'.?'[message.endswith('?')]} See {self.prog} --help.\n",
        )


def parse(argv: list[str]) -> dict[str, Any]:
    """The command's name under "command", and the arguments that were given."""
    parser, commands = _build()
    if not argv:
        parser.print_help()
        parser.exit(2)
    spelled = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    arguments, unknown = parser.parse_known_args(spelled)
    if unknown:
        command = commands[arguments.command]
        flags = re.findall(r"--[a-z-]+", command.format_help())
        typed = unknown[0].partition("=")[0]
        theirs = aliases.pointer(typed.lstrip("-").replace("-", "_"), _flag) * ("--gamma" in flags)
        near = theirs or suggestion(typed, flags) if typed[:1] == "-" else ""
        command.error(f"Unexpected {unknown[0]}.{near}")
    if arguments.command == "sweep":
        try:
            arguments.grid = grids.parse(getattr(arguments, "grid", []))
        except ValueError as error:
            commands["sweep"].error(str(error))
    return vars(arguments)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _build() -> tuple[_Parser, dict[str, Any]]:
    parser = _Parser(prog="bdqn", description="Bootstrapped DQN in JAX.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("bdqn-jax")
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, **options: Any) -> Any:
        examples = [f"examples:\n{_EXAMPLES[name]}"] if name in _EXAMPLES else []
        description = "\n\n".join([text, *examples, *[_TASKS] * (name in ("train", "sweep"))])
        return commands.add_parser(name, help=text, description=description, **options)

    train = command("train", "Train an agent.", usage="bdqn train ENV [options] [settings]")
    train.add_argument("env", nargs="?", metavar="ENV", help=definitions.describe("env"))
    _switch(train, "--show-config", "Print the resolved settings as TOML, and train nothing.")

    usage = "bdqn sweep ENV [ENV ...] --grid NAME=A,B [NAME=A,B ...] [options] [settings]"
    sweep = command("sweep", "Train a run for each cell of a grid of settings.", usage=usage)
    sweep.add_argument("env", nargs="*", metavar="ENV", help="One environment, or several.")
    sweep.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        metavar="NAME=A,B",
        help="The values to try for a setting, or for env_args.NAME. The last varies fastest.",
    )
    for each in (train, sweep):
        each.add_argument("--config", metavar="FILE", help="Settings in TOML. Flags override them.")
        each.add_argument(
            "--run-dir", metavar="DIR", help="Where to write; by default under runs/."
        )
        _switch(each, "--resume", "Start, continue or do nothing, as the run directory needs.")
        _add_settings(each)
        _add_processes(each)

    resume = command("resume", "Continue a run or a sweep from its last checkpoint, or extend it.")
    resume.add_argument("run", metavar="RUN_DIR", help="A policy file starts a new run.")
    resume.add_argument("--total-timesteps", metavar="N", help="The run's new length.")
    _add_processes(resume)

    evaluate = command("evaluate", "Play a run's policies on fresh episodes.")
    evaluate.add_argument(
        "runs", nargs="+", metavar="RUN_DIR", help="Runs, sweeps or policy files."
    )
    evaluate.add_argument("--env", metavar="ENV", help="Another environment with the same spaces.")
    evaluate.add_argument("--episodes", metavar="N", help="Episodes for each seed (100).")
    evaluate.add_argument("--seed", type=int, metavar="N", help="Only this seed's policy.")
    _switch(evaluate, "--best", "The policy that did best during training, not the last.")
    _switch(evaluate, "--per-head", definitions.describe("eval_per_head"))
    evaluate.add_argument("--epsilon", metavar="X", help=definitions.describe("eval_epsilon"))
    evaluate.add_argument("--max-steps", metavar="N", help=definitions.describe("eval_max_steps"))
    evaluate.add_argument("--video", metavar="FILE", help="Film one episode, as .mp4 or .gif.")

    plot = command("plot", "Draw learning curves, diagnostics, a sweep's heat map, or profiles.")
    plot.add_argument(
        "--output", metavar="FILE", help=".png, .svg or .pdf; by default in the first run."
    )
    plot.add_argument("--kind", choices=("curves", "diagnostics", "heatmap", "profile"))
    plot.add_argument(
        "--x", choices=("steps", "episodes", "seconds"), help="What curves run along."
    )

    compare = command("compare", "Compare runs over seeds and tasks, with bootstrap intervals.")
    compare.add_argument("--format", choices=("text", "json", "csv", "markdown", "latex"))
    for each in (plot, compare):
        _add_scores(each)

    bench = command("bench", "Measure speed and memory on this machine.")
    bench.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    bench.add_argument("--seconds", metavar="X", help="Time to measure each for (3).")
    bench.add_argument("--trace", metavar="DIR", help="Write a profiler trace here.")
    _switch(bench, "--scaling", "Weak and strong scaling of an update, from 1 device to all.")
    _add_processes(bench)
    _add_settings(bench)

    for each in (evaluate, compare, bench):
        _switch(each, "--json", "Print JSON.")
    return parser, commands.choices


def _switch(parser: Any, flag: str, text: str) -> None:
    parser.add_argument(flag, action="store_true", help=text)


def _add_processes(parser: Any) -> None:
    group = parser.add_argument_group("several processes")
    _switch(group, "--distributed", "Detect the other processes on Cloud TPU or Slurm.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="The first process's address.")
    group.add_argument("--num-processes", type=int, metavar="N", help="How many take part.")
    group.add_argument("--process-id", type=int, metavar="N", help="This one's place, from 0.")
    group.add_argument("--bind-address", metavar="HOST:PORT", help="Where the first one listens.")
    group.add_argument(
        "--local-device-ids",
        type=int,
        nargs="+",
        metavar="N",
        help="The accelerators for this one.",
    )


def _add_scores(parser: Any) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="Runs or sweeps.")
    parser.add_argument("--labels", nargs="+", metavar="TEXT", help="Another name for each run.")
    parser.add_argument("--metric", metavar="NAME", help="return, length, or a name in info.")
    parser.add_argument(
        "--source",
        choices=("training", "evaluation"),
        help="By default training; but evaluation offline, and for the explorer if there are 5.",
    )
    parser.add_argument(
        "--smoothing", metavar="N", help="Episodes (20) or evaluations (1) in each mean."
    )
    parser.add_argument(
        "--by",
        choices=("final", "area", "steps", "episodes", "seconds"),
        help="A seed's score: its last value, its mean over the run, or its time to --threshold.",
    )
    parser.add_argument("--threshold", metavar="X", help="The value that a seed is to reach.")


def _add_settings(parser: Any) -> None:
    """A default is shown only if every run gets it."""
    defaults, named = definitions.Config().as_dict(), ", ".join(presets.PRESETS)
    parser.epilog = textwrap.fill(
        "A setting without a default here gets it from the algorithm or the preset: bdqn train "
        f"ENV --show-config prints them all. The presets are {named}.",
        break_on_hyphens=False,
    )
    for topic, names in definitions.groups().items():
        group = parser.add_argument_group(f"settings: {topic.lower()}")
        for name in (name for name in names if name not in ("env", "python_objects")):
            kind = definitions.SETTINGS[name].type
            options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "NAME")}  # type: ignore[arg-type]
            if kind is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif kind == Arguments:
                options = {"nargs": "+", "action": "extend", "metavar": "NAME=VALUE"}
            elif kind == tuple[int, ...]:
                options = {"nargs": "*", "metavar": "N"}
            is_shown = presets.is_fixed(name) and defaults[name] not in ("", [], {})
            text = (
                definitions.describe(name) + f" Default: {json.dumps(defaults[name])}." * is_shown
            )
            group.add_argument(_flag(name), help=text, **options)
