"""How much faster than its peers is bdqn_jax, on the same work and the same machine?"""

import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np

import bdqn_jax as bdqn
from experiments.peers import command
from experiments.study import Row, Study, distinct, panels, select


class Peer(NamedTuple):
    """A script in peers/, its environment, and the settings among which its best is found."""

    name: str
    home: str
    script: str
    variants: list[Row]


def _baselines(library: str, env: str) -> Peer:
    variants = [{"library": library, "env": env, "threads": n} for n in (1, os.cpu_count())]
    return Peer(library, "torch", "baselines_dqn.py", variants)


def _rejax(replay: int, **sizes: int) -> Peer:
    own = sizes | {"replay": replay, "cores": os.cpu_count() if sizes["seeds"] > 1 else 1}
    return Peer("rejax", "rejax", "rejax_dqn.py", [own, own | {"compiler_options": {}}])


REPLAY_SIZES = {"-small-replay": 2_000, "": 100_000}
"""rejax slows down as its replay grows, so both sides are timed at two sizes."""
RIVALS: dict[str, list[Peer]] = {
    **{
        f"deep-sea-{n}": [Peer("bsuite", "bsuite", "bsuite_boot_dqn.py", [{"size": n}])]
        for n in (10, 20, 30, 50)
    },
    **{
        f"cartpole-compiled{suffix}": [_rejax(size, envs=16, seeds=1)]
        for suffix, size in REPLAY_SIZES.items()
    },
    **{
        f"cartpole-seeds{suffix}": [_rejax(size, envs=4, seeds=16)]
        for suffix, size in REPLAY_SIZES.items()
    },
    "cartpole-envpool": [_baselines("SBX", "CartPole-v1"), _baselines("SB3", "CartPole-v1")],
    "update-atari": [
        Peer("PyTorch", "torch", "torch_update.py", [{"channels_last": on} for on in (True, False)])
    ],
    "pong-dqn": [_baselines("SB3", "Pong-v5")],
}


def time_peer(peer: Peer, variant: Row, seconds: float) -> float:
    """A peer's steady rate, in a fresh process."""
    output = subprocess.check_output(
        command(peer.home, peer.script, variant | {"seconds": seconds})
    )
    return float(output.split()[-1])


def race(workload: str, rounds: int, seconds: float, peers: bool) -> list[Row]:
    """Us, then each peer, over and over. The first round finds each peer's best settings."""
    unit = "updates_per_second" if workload.startswith("update") else "steps_per_second"
    rivals = {peer.name: peer for peer in RIVALS[workload] if peers}
    rows: list[Row] = []
    for number in range(rounds):
        ours = bdqn.bench(workload, seconds=seconds)["results"][0][unit]
        rows.append({"round": number, "library": "bdqn_jax", "rate": ours, "settings": None})
        for name, peer in rivals.items():
            rates = [time_peer(peer, variant, seconds) for variant in peer.variants]
            best = peer.variants[int(np.argmax(rates))]
            rivals[name] = peer._replace(variants=[best])
            rows.append({"round": number, "library": name, "rate": max(rates), "settings": best})
    return rows


def main() -> None:
    """Run the races, and report ratios of medians."""
    workloads = {"nargs": "+", "choices": RIVALS, "default": list(RIVALS), "metavar": "NAME"}
    study = Study("speed", __doc__, workloads=workloads)
    if study.quick:
        print("--quick installs no peers, and only times this library.", file=sys.stderr)
        cases = [{"workload": "cartpole-envpool", "rounds": 1, "seconds": 0.5, "peers": False}]
    else:
        plan = {"rounds": 3, "seconds": 2, "peers": True}
        cases = [{"workload": name} | plan for name in study.arguments.workloads]
    rows = study.run(race, cases)

    answer, (figure, [axes]) = [], panels(1)
    for name in distinct(rows, "workload"):
        ours = select(rows, "rate", workload=name, library="bdqn_jax")
        answer.append({"workload": name, "ours": np.median(ours)})
        rivals = {
            p: select(rows, "rate", workload=name, library=p)
            for p in distinct(rows, "library", workload=name)[1:]
        }
        if rivals:
            peer = max(rivals, key=lambda each: np.median(rivals[each]))
            ratio, by_round = (
                np.median(ours) / np.median(rivals[peer]),
                np.divide(ours, rivals[peer]),
            )
            rates = ", ".join(f"{p} {np.median(rates):,.1f}" for p, rates in rivals.items())
            answer[-1] |= {"peers": rates, "ratio": ratio}
            axes.barh(f"{name} / {peer}", ratio, color="C0")
            axes.plot([by_round.min(), by_round.max()], [len(answer) - 1] * 2, color="black")
    if sea := [row["ratio"] for row in answer if "deep-sea" in row["workload"]]:
        answer.append({"workload": "deep-sea, geometric mean", "ratio": np.exp(np.log(sea).mean())})
    axes.invert_yaxis()
    axes.set(xlabel="times the fastest peer\n(line: range over rounds)")
    study.finish(rows, figure, answer)
    for saved in study.scratch.glob("*.json"):  # A finished table is never reused: it is a timing.
        saved.unlink()


if __name__ == "__main__":
    main()
