"""Reads what format 1 stored as what today's format would have. It changes no file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bdqn_jax.errors import BdqnError
from bdqn_jax.runs import arrays, files, tables

Data = dict[str, Any]

_ABSENT_AT_FIRST = {"reward_scale": 1.0, "reward_noise": 0.0, "relative_noise": 0.0}
_ADDED = {
    "use_action_mask": False,
    "single_copy": False,
    "fire_on_reset": True,
    "normalize_observations": False,
    "noisy_layers": False,
    "dithering": "epsilon-greedy",
    "repeat_exponent": 2.0,
    "bonus": "none",
    "bonus_scale": 1.0,
    "bonus_rate": 1e-4,
    "sampler": "uniform",
    "priority_exponent": 0.6,
    "importance_exponent": 0.4,
    "importance_steps": 0,
    "explorer": False,
    "planned_share": 0.8,
    "novelty_share": 0.5,
    "novelty_gamma": 0.95,
    "count_elements": True,
    "cell_rate": 0.8,
    "repeat_penalty": 0.0,
    "normalize_rewards": False,
    "averaging": 0.0,
}
"""The settings that format 1 lacked, at the values that do as it did."""
_UNEXPLORED: Data = {"first_reward_at": None, "exploration": {}}
_KEYS = {"agent.key": "actor.key", "agent.learner.key": "student.key", "world.key": "world.key"}
_MOVED = {
    "agent.acting.actor": "actor.head",
    "agent.replay.storage.ticks": "actor.replay.size",
    "agent.replay.storage.records.": "actor.replay.transitions.",
    "agent.replay.storage.": "actor.replay.",
    "metrics.": "student.",
}
"""Where the other arrays of a state were. The first prefix that fits applies."""


def recipe(header: Data) -> Data:
    """A recipe from the header of a policy, whose space included the frame stack."""
    settings = _ABSENT_AT_FIRST | header["settings"] | _ADDED

    def frame(space: Data) -> Data:
        if "dict" in space:
            return {"dict": {name: frame(part) for name, part in space["dict"].items()}}
        if "tuple" in space:
            return {"tuple": list(map(frame, space["tuple"]))}
        old = space["field"]
        frames = settings["frame_stack"] = settings["frame_stack"] if old["stacked"] else 1
        each = {name: old[name][: len(old[name]) // frames] for name in ("sizes", "starts")}
        each |= {"shape": old["shape"][old["stacked"] :], "frame_axes": 0, "origin": []}
        return {"field": old | each}

    start, stop = header["actions"]
    return {
        "observation": frame(header["space"]),
        "settings": settings,
        "given": [],
        "actions": {"sizes": [stop - start], "starts": [start], "shape": [], "dtype": "int64"},
        "masked": False,
        "from_format_1": True,
    }


def run_recipe(folder: Path) -> Data | None:
    """A run's recipe, from any of its policies; None if it never saved one."""
    found = [*folder.glob("policies/*.npz"), *sorted(folder.glob("checkpoints/*/policies/*.npz"))]
    for path in found:
        try:
            header = arrays.read(path)[1]
        except files.DamagedError:
            continue
        return recipe(header) if header["format"] == 1 else header["recipe"]
    return None


def weight(read: Callable[[str], Any], name: str, like: Any, settings: Data) -> Any:
    """An array of the weights or of a learner's state, by its name there; None if it is absent."""
    is_centred = settings["torso"] == "small" and "torso" not in settings["python_objects"]
    if name == "prior.offset" or (is_centred and name.endswith(".brightness")):
        return np.zeros(like.shape, like.dtype)
    if name.startswith("opt_state.1.read."):  # Any row may have been read.
        rows = read("opt_state.1.idle").shape[-1]
        every = {"order": np.arange(rows), "size": rows, "is_listed": True}
        return np.broadcast_to(every[name.rpartition(".")[2]], like.shape)
    if name == "prior.scale":
        return np.full(like.shape, settings["prior_scale"], like.dtype)
    if name == "prior.values" and (table := read("prior")) is not None:
        return table * np.float32(settings["prior_scale"])
    if settings["max_grad_norm"]:  # Clipping was the first link of the optimiser's chain.
        name = re.sub(r"^opt_state\.", "opt_state.1.", name)
    return read(re.sub(r"^prior\.params\.", "prior.", name))


def weights(old: Data, like: Data, settings: Data) -> Data:
    """A policy's weights. Arrays that `like` does not name stay, to be reported."""
    left = dict(old)

    def take(name: str) -> Any:
        return left.pop(f"weights.{name}", None)

    new = {k: weight(take, k.removeprefix("weights."), x, settings) for k, x in like.items()}
    return {name: array for name, array in new.items() if array is not None} | left


def summary(data: Data, folder: Path) -> Data:
    """A summary, with what can be told of its logs."""
    logs = {"episodes": [sum(seed["episodes"] for seed in data["seeds"]), None]}
    for path in folder.glob(f"checkpoints/{data['steps']}/checkpoint.json"):
        try:
            logs = _logs(files.read_json(path)["logs"], folder) | logs
        except files.DamagedError:
            break
    return data | {"logs": logs}


def checkpoint(record: Data, path: Path) -> Data:
    """A checkpoint's record. Format 1 kept sizes in place of checksums."""
    for name, size in record["files"].items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise files.DamagedError(f"The checkpoint {path} is damaged: {name} has another size.")
    folder, clock, seeds = path.parents[1], record["clock"], record["seeds"]
    if not (stored := run_recipe(folder)):
        raise files.DamagedError(f"The checkpoint {path} is damaged: no policy can be read.")
    settings, steps = stored["settings"], clock["tick"] * stored["settings"]["num_envs"]
    logs, policies = _logs(record["logs"], folder), path
    try:
        final = files.read_json(folder / "summary.json")
    except BdqnError:
        final = {"steps": None}
    # The final evaluation came after the checkpoint, and only the run directory has it.
    if final["steps"] == steps and (final["finished"] or "logs" in final):
        logs, policies = final.get("logs") or _logs(dict.fromkeys(record["logs"]), folder), folder
    last, period = steps >= settings["total_timesteps"], settings["eval_every"] or 1
    off_schedule = steps % period >= settings["num_envs"]
    due = policies == path and (clock["evaluation_due"] or (last and off_schedule))
    each = [
        {"seed": settings["seed"] + n, "steps": own["step"], "solved_at": None}
        for n, own in enumerate(seeds)
    ]
    return record | {
        "files": {},
        "recipe": stored,
        "policies": policies.relative_to(folder).as_posix(),
        "seeds": [own | _UNEXPLORED | {"evaluated_at": 0 if due else own["step"]} for own in seeds],
        "summary": clock | {"finished": False, "steps": steps, "seeds": each, "logs": logs},
    }


def state(path: Path, record: Data, like: Data, numbers: Data) -> Data:
    """Each array that `like` names, from a checkpoint. Names begin with a seed group's number."""
    whole, settings = _read_orbax(path / "state"), record["recipe"]["settings"]
    constants = {f"agent.numbers.{name}": value for name, value in numbers.items()}
    constants |= dict.fromkeys(("agent.faults", "agent.acting.first", "agent.acting.reward"), 0)
    constants["agent.ticks"] = min(record["clock"]["tick"], 2**31 - 1)

    def convert(group: str, name: str) -> Any:
        wanted = like[f"{group}.{name}"]

        def read(old: str) -> Any:
            return _joined(path, whole, f"{group}.{old}", wanted.shape)

        if name in constants:
            return np.full(wanted.shape, constants[name])
        if name in _KEYS:  # Each device had one.
            return read(_KEYS[name]).reshape(wanted.shape[0], -1)[:, :2]
        if seen := re.fullmatch(r"(world\.present\.obs|agent\.acting\.frames)(.*)", name):
            frames = convert(group, f"agent.replay.storage.frames{seen[2]}")
            rows = convert(group, "agent.replay.storage.current")
            # Acting will add the present frame to its stack again.
            rows = rows[..., -1:] if name.startswith("world") else np.roll(rows, 1, -1)
            return np.take_along_axis(frames, rows.reshape(*frames.shape[:-2], -1, 1), axis=-2)
        if (part := name.removeprefix("agent.learner.")) != name:
            return weight(lambda old: read(f"student.learner.{old}"), part, wanted, settings)
        moved = (name.replace(k, v, 1) for k, v in _MOVED.items() if name.startswith(k))
        if name in ("agent.replay.storage.records.action", "world.running.last_action"):
            return read(next(moved, name)) - record["recipe"]["actions"]["starts"][0]
        return read(next(moved, name))

    new = {name: convert(*name.split(".", 1)) for name in like}
    return {
        name: array.reshape(like[name].shape) if array.size == like[name].size else array
        for name, array in new.items()
        if array is not None
    }


def _joined(path: Path, whole: Data, name: str, shape: tuple[int, ...]) -> Any:
    """An array that Orbax wrote. A large one was cut into pieces along its longest axis."""
    pieces = [] if name in whole else [each for each in path.iterdir() if each.stem == name]
    for piece in pieces:
        axis, data = int(np.argmax(shape)), _read_orbax(piece)[name]
        array = whole.setdefault(name, np.zeros(shape, data.dtype))
        start = min(int(piece.suffix[1:]), shape[axis] - data.shape[axis])
        array.swapaxes(0, axis)[start : start + data.shape[axis]] = data.swapaxes(0, axis)
    return whole.get(name, None if all(shape) else np.zeros(shape))


def _read_orbax(path: Path) -> Data:
    import orbax.checkpoint as ocp

    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            names = reader.metadata(path).item_metadata.tree
            plain = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            return reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=plain))
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises Exception itself when an array cannot be read.
        reason = f"{error.__cause__ or error}\n".splitlines()[0][:200]
        raise files.DamagedError(f"The checkpoint {path.parent} is damaged: {reason}") from error


def _logs(lengths: Data, folder: Path) -> Data:
    """Row counts from lengths in bytes, as the run wrote them. A length of None is the whole."""
    logs = {}
    for file, length in lengths.items():
        name, _, kind = file.partition(".")
        if name in tables.DTYPES:
            text = tables.to_csv(tables.read(folder, name, -1), header=True)
        elif name == "probes":
            text = b"".join(line + b"\n" for line in (folder / file).read_bytes().splitlines())
        else:
            continue
        lacks_a_row = len(text) < (length or 0)
        logs[name] = [text[:length].count(b"\n") - (kind == "csv") + lacks_a_row, None]
    return logs
