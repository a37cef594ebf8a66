import inspect
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bdqn_jax as bdqn
from bdqn_jax.runs import settings
from bdqn_jax.settings import presets, resolution
from bdqn_jax.settings.definitions import choices
from bdqn_jax.settings.parsing import parse
from tests.tasks import found


def resolve(*layers):
    return resolution.resolve([parse(layer) for layer in layers], {})


CLEAN = "num_heads = 4\ntotal_timesteps = 1000000\nhidden_sizes = [8, 8]\n"


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("_", "-"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", '"1_000_000"').replace("[8, 8]", '"8,8"'),
    ],
)
def test_a_file_as_people_type_it_reads_like_a_clean_one(typed, tmp_path):
    (tmp_path / "a.toml").write_bytes(typed.encode())
    expected = {"num_heads": 4, "total_timesteps": 10**6, "hidden_sizes": (8, 8)}
    assert settings.read(tmp_path / "a.toml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"num_head = 4", r"Did you mean num_heads.*a\.toml"),
        (b"num_heads: 4", "not valid TOML.*line 1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"num_heads = 2.5", "whole number"),
        (b"num_heads = true", "whole number"),
        (b"gamma = nan", "finite"),
        (b"num_heads = 2\nnum-heads = 3", "twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(bdqn.BdqnError, match=message):
        settings.read(tmp_path / "a.toml")


def test_presets_then_files_then_flags_and_algorithms_expand_first():
    file = {"preset": "bsuite", "algorithm": "dqn", "epsilon_end": 0.2, "gamma": 0.5}
    config = resolve(file, {"gamma": 0.7})
    assert (config.batch_size, config.num_heads, config.epsilon_end, config.gamma) == (
        128,
        1,
        0.2,
        0.7,
    )
    back = resolve(file, {"algorithm": "bootstrapped"})
    assert (back.num_heads, back.prior_scale, back.epsilon_start) == (20, 5, 0)


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_resolved_settings_are_valid_as_a_file(preset, tmp_path):
    for algorithm in choices("algorithm"):
        typed = {"preset": preset, "algorithm": algorithm, "env_args": ["a=1", 'b=x"y']}
        config = resolve(typed | {"label": 'é "$1"\n'})
        settings.write(tmp_path / "config.toml", config)
        assert resolve(settings.read(tmp_path / "config.toml")) == config


def test_environment_arguments_are_typed_and_merged():
    flags = {"env_args": ["slippery=False", "map-name=8x8", "p=0.5"]}
    config = resolve({"env_args": {"p": 1, "kept": [1]}}, flags)
    assert dict(config.env_args) == {"slippery": False, "map_name": "8x8", "p": 0.5, "kept": [1]}


def test_large_integers_keep_every_digit():
    assert parse({"total_timesteps": "9_007_199_254_740_993"}) == {"total_timesteps": 2**53 + 1}


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a\u00e9"')
)
NAMES = st.sampled_from(["tuple", "none", "shape", "goal"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(NAMES | st.integers(0, 2) | st.just((0, 1)), inner, max_size=2)
    ),
    max_leaves=6,
)


@given(arguments=st.dictionaries(NAMES, VALUES))
def test_environment_arguments_come_back_from_a_file_as_they_were(arguments, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "arguments.toml"
    settings.write(path, resolve({"env_args": arguments}))
    assert dict(resolve(settings.read(path)).env_args) == arguments


def test_tuples_can_be_typed(tmp_path):
    (tmp_path / "a.toml").write_text(
        "[env_args]\ngoal = {tuple = [0, 4]}\n"
        "[env_args.config.observation]\nobservation_shape = [128, 64]\nweights = [1, 2]\n"
    )
    config = resolve(settings.read(tmp_path / "a.toml"), {"env_args": ["start=(1,2)", "x=None"]})
    assert dict(config.env_args) == {
        "goal": (0, 4),
        "config": {"observation": {"observation_shape": (128, 64), "weights": [1, 2]}},
        "start": (1, 2),
        "x": None,
    }


@pytest.mark.parametrize(
    ("env", "given"),
    [
        ("DeepSea-5", {}),
        ("DeepSea-5", {"algorithm": "dqn"}),
        ("DeepSea-5", {"torso_sizes": 8}),
        ("Chain-5", {"algorithm": "optimistic"}),
        ("CartpoleSwingup-0", {"algorithm": "rnd"}),
        ("CartPole-v1", {"algorithm": "noisy", "epsilon_start": 0.5}),
    ],
)
def test_spelling_out_a_value_that_a_run_has_anyway_changes_nothing(env, given):
    config = found(env, **given)[1].config
    assert found(env, **vars(config))[1].config == config
    for name, value in vars(config).items():
        assert found(env, **given | {name: value})[1].config == config, name


@pytest.mark.parametrize(
    "change", [{"optimizer": "rmsprop"}, {"torso_sizes": 8}, {"loss": "huber"}]
)
def test_a_network_or_an_optimiser_never_swaps_the_algorithm(change):
    assert found("DeepSea-5", **change)[1].config.explorer


@pytest.mark.parametrize(
    ("env", "given", "need"),
    [
        ("DeepSea-5", {"algorithm": "dqn", "cell_rate": 0.1}, "explorer is on"),
        ("Pong-v5", {"mask_prob": 0.1}, "mask is bernoulli"),
        ("Chain-5", {"temperature": 2}, "acting is softmax"),
        ("Chain-5", {"algorithm": "dqn", "reward_noise": 1}, "num_heads is above 1"),
        ("Chain-5", {"preset": "chain", "layer_norm": True}, "torso_sizes"),
        ("CartPole-v1", {"noop_max": 3}, "Atari"),
        ("CartPole-v1", {"byte_scale": 8}, "uint8"),
    ],
)
def test_a_setting_without_an_effect_is_refused(env, given, need):
    with pytest.raises(bdqn.BdqnError, match=f"{[*given][-1]} = .* no effect.*{need}"):
        found(env, **given)


def test_a_later_layer_may_take_a_settings_effect_away(tmp_path):
    (tmp_path / "a.toml").write_text("mask_prob = 0.9\ntotal_timesteps = 2\neval_every = 0")
    run = bdqn.train("Chain-5", config=tmp_path / "a.toml", algorithm="dqn", progress=False)
    assert run.config.mask == "ones"


@pytest.mark.parametrize(
    ("name", "pointer"),
    [("lr", "learning_rate"), ("target_update_interval", "target_period, which counts updates")],
)
def test_another_librarys_name_gets_a_pointer(name, pointer, bdqn_command):
    with pytest.raises(bdqn.BdqnError, match=pointer):
        bdqn.train("Chain-5", **{name: 1})
    assert f"--{pointer.replace('_', '-')}" in bdqn_command("train", f"--{name}", 1)[2]


def test_help_shows_only_defaults_that_every_run_gets(bdqn_command):
    text = bdqn_command("train", "--help")[1]
    assert text.index("examples:") < text.index("DeepSea-N") < text.index("settings: learning")
    entries = " ".join(text.split()).split(" --")
    shown = [x.split()[0].removeprefix("no-").replace("-", "_") for x in entries if "Default:" in x]
    assert "temperature" in shown and "gamma" not in shown
    for env in ("DeepSea-5", "Chain-5", "CartpoleSwingup-3", "CartPole-v1", "Pong-v5"):
        config = tomllib.loads(bdqn_command("train", env, "--show-config")[1])
        assert all(config[name] == bdqn.Config().as_dict()[name] for name in shown)
        assert config == bdqn.resolve_config(env).as_dict()


def test_python_lists_and_completes_every_setting():
    names = vars(bdqn.Config()).keys() - {"python_objects"}
    for function in (bdqn.train, bdqn.sweep):
        assert names <= inspect.signature(function).parameters.keys()
        assert "learning_rate: The optimiser's step size." in function.__doc__


def test_a_short_run_still_has_five_evaluations_unless_they_are_dear():
    cases = [("CartPole-v1", {}), ("CartPole-v1", {"eval_every": 2_000}), ("Pong-v5", {})]
    found = [bdqn.resolve_config(env, total_timesteps=3_000, **own) for env, own in cases]
    assert [config.eval_every for config in found] == [600, 2_000, 250_000]
