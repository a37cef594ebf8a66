"""What earlier releases stored opens whole, and today's names in files do not drift."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bdqn_jax as bdqn
from bdqn_jax.core import rows
from bdqn_jax.envs import survey
from bdqn_jax.loops.compiled import CompiledLoop
from bdqn_jax.loops.host import HostLoop
from bdqn_jax.parallel.placement import Placement
from bdqn_jax.runs import checkpoints, schema, settings
from bdqn_jax.runs.directory import Directory
from bdqn_jax.settings import build, presets
from bdqn_jax.settings.recipe import Parts
from tests.format_1.tasks import OBJECTS
from tests.format_2.tasks import masked
from tests.tasks import TINY, on_cpus, train

HERE = Path(__file__).parent
RECORDED = [
    "pong",
    "seeds",
    "row-adam",
    "nested",
    "minigrid",
    "dense-priors",
    "rank-4",
    "own-parts",
]
RECORDED += ["two-devices"] * (jax.device_count() > 1)


def copy(name, tmp_path, version=1):
    return shutil.copytree(HERE / f"format_{version}" / name, tmp_path / name)


def parts_of(name):
    return {key: value for key, value in OBJECTS.get(name, {}).items() if key != "env"}


def recorded(name, space):
    with np.load(HERE / f"format_1/{name}.npz") as file:
        leaves = [file[key] for key in file if key.startswith("arr_")]
        return jax.tree.unflatten(jax.tree.structure(space), leaves), file["q"], file["later_q"]


@pytest.mark.parametrize("name", sorted({*RECORDED, "two-devices"}))
def test_a_policy_in_format_1_keeps_its_q_values(name, tmp_path):
    run = bdqn.load_run(HERE / "format_1" / name, **parts_of(name))
    obs, expected, _ = recorded(name, run.policy().model.space)
    for row, seed in enumerate(run.config.seeds[:2]):
        run.policy(seed, best=True).save(tmp_path / "again.npz")
        policies = run.policy(seed), bdqn.load_policy(tmp_path / "again.npz", **parts_of(name))
        found = [policy.q_values(obs) for policy in policies]
        np.testing.assert_allclose(found, expected[row], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", RECORDED)
def test_a_checkpoint_in_format_1_goes_on_learning_as_it_would_have(name):
    """This needs its replay, targets and optimiser state, as well as its weights."""
    folder, parts = Directory(HERE / "format_1" / name), Parts(**parts_of(name))
    recipe, path = folder.recipe(), folder.checkpoints.newest_first()[0]
    env, record = (
        survey.stored_run(OBJECTS.get(name, {}).get("env"), recipe),
        checkpoints.read_record(path),
    )
    placement = Placement(**record["placement"])
    loop = (CompiledLoop if env.jax_env else HostLoop)(env, recipe, parts, placement)
    shapes = [loop.shapes] * (recipe.config.num_seeds // placement.seeds)
    state = checkpoints.restore(path, record, shapes, loop.agent.numbers)[-1]
    agent = jax.tree.map(lambda x: np.array(x)[-1], state.agent)
    held = jax.tree.map(lambda x: x[-1] if placement.shards > 1 else x, agent.replay.storage)
    built = build.agent(recipe, parts).components(agent.numbers)
    size = len(held.records.action)
    storage = dataclasses.replace(built.replay.storage, num_envs=2, buffer_size=size)

    @jax.jit
    def later_q(held, learner):
        batch = storage.gather(held, storage.ids(held, jnp.arange(4), jnp.arange(4) % 2))
        batch = batch._replace(reward=batch.reward.reshape(4, -1) + 0 * batch.mask)
        learner = jax.lax.fori_loop(0, 9, lambda _, s: built.learner.update(s, batch)[0], learner)
        return built.learner.q(learner.weights, batch.next_obs)

    # The small torso now learns its filters' brightness too.
    tolerance = 0.03 if recipe.config.torso == "small" else 2e-3
    expected = recorded(name, recipe.spaces.observation)[2]
    np.testing.assert_allclose(later_q(held, agent.learner), expected, atol=tolerance)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.core) for x in ("deep-sea", "cartpole")] + RECORDED,
)
def test_a_run_in_format_1_opens_whole_and_trains_on(name, tmp_path):
    path, objects = copy(name, tmp_path), OBJECTS.get(name, {})
    stored = bdqn.load_run(path, **parts_of(name))
    assert stored.summary["finished"] and len(stored.episodes) and len(stored.values)
    longer = bdqn.resume(path, total_timesteps=400, progress=False, **objects)
    for table in ("episodes", "evaluations", "values"):
        before = getattr(stored, table)
        np.testing.assert_array_equal(getattr(longer, table)[: len(before)], before)
    assert longer.summary["updates"] == 180
    assert dataclasses.replace(stored.config, total_timesteps=400) == longer.config
    assert bdqn.load_run(path).summary["format"] == 2
    if name in ("cartpole", "nested"):
        assert bdqn.evaluate(path, best=True, episodes=2, **objects)["episodes"] == 2
        assert not longer.policy().model.recipe.spaces.masked


def test_a_large_table_in_format_1_has_every_row_in_use(monkeypatch):
    monkeypatch.setattr(rows, "LARGE", 0)
    test_a_checkpoint_in_format_1_goes_on_learning_as_it_would_have("row-adam")


def test_a_compiled_episode_in_format_1_goes_on_where_it_stood(tmp_path):
    """The run stopped two steps into an episode of five."""
    run = bdqn.resume(copy("row-adam", tmp_path), total_timesteps=260, progress=False)
    assert set(run.episodes["length"]) == {5}
    assert run.visits[0].reshape(5, 5).sum(axis=1).tolist() == [52] * 5


@pytest.mark.core
@pytest.mark.parametrize("name", ["baselines", "nested", "explorer"])
def test_a_run_in_format_2_opens_whole_and_trains_on(name, tmp_path):
    """Reading a policy checks its stored Q-values. Never regenerate these: add a migration."""
    path, objects = copy(name, tmp_path, version=2), {"env": masked} if name == "nested" else {}
    stored = bdqn.load_run(path)
    longer = bdqn.resume(path, total_timesteps=120, progress=False, **objects)
    np.testing.assert_array_equal(longer.episodes[: len(stored.episodes)], stored.episodes)
    assert longer.summary["updates"] == 40 and len(longer.evaluations) == 2


def test_on_two_devices():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "two-devices and not policy"]
    subprocess.run(command, env=on_cpus(2), check=True)


def test_the_command_that_began_a_run_in_format_1_still_resumes_it(tmp_path):
    path = copy("cartpole", tmp_path)
    (path / "summary.json").unlink()
    run = train("CartPole-v1", run_dir=path, resume=True, total_timesteps=200)
    assert run.summary["finished"] and not run.config.normalize_observations
    assert len(run.episodes) == 6


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("config.toml", lambda text: text.replace("0.99", "0.5"), "gamma was 0.99"),
        ("episodes.csv", lambda text: text[:80], "cut short"),
        ("values.csv", lambda text: text[:200], "cut short"),
    ],
)
def test_a_changed_file_is_noticed_in_format_1_too(file, harm, message, tmp_path):
    path = copy("cartpole", tmp_path) / file
    path.write_text(harm(path.read_text()))
    with pytest.raises(bdqn.BdqnError, match=message):
        bdqn.load_run(path.parent)


@pytest.mark.parametrize("name", ["cartpole", "deep-sea", "pong", "row-adam"])
def test_the_settings_file_of_a_run_in_format_1_still_starts_a_new_run(name):
    typed = settings.read(HERE / "format_1" / name / "config.toml")
    assert vars(survey.new_run(None, [typed])[1].config).items() >= typed.items()


def test_stored_settings_are_never_resolved_again(tmp_path, monkeypatch):
    before = train(run_dir=tmp_path, total_timesteps=200).config
    monkeypatch.setitem(presets.PRESETS, "discrete", {"gamma": 0.1, "dueling": True})
    again = train(run_dir=tmp_path, total_timesteps=200, resume=True).config
    monkeypatch.delitem(presets.PRESETS, "discrete")
    longer = bdqn.resume(tmp_path, total_timesteps=TINY["total_timesteps"], progress=False).config
    assert before == again == dataclasses.replace(longer, total_timesteps=200)


def test_the_schema_names_every_field_and_a_rename_changes_no_file():
    for kind, names in schema.NAMES.items():
        fields = getattr(kind, "_fields", None) or dataclasses.fields(kind)
        assert len(fields) == len(set(names.split())), kind
    renamed = dataclasses.make_dataclass("Renamed", ["a", "b", "c"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(schema.NAMES, renamed, schema.NAMES[Placement])
        assert schema.decode(renamed, schema.encode(Placement(4, 2, 1))) == renamed(4, 2, 1)


def test_a_newer_format_is_refused(tmp_path):
    path = copy("cartpole", tmp_path) / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(bdqn.BdqnError, match="Upgrade bdqn-jax"):
        bdqn.load_run(path.parent)
