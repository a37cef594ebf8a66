import pytest

import bdqn_jax as bdqn
from bdqn_jax import presets
from bdqn_jax.config import choices, parse
from bdqn_jax.runs import settings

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
    config = presets.resolve(file, {"gamma": 0.7})
    assert (config.batch_size, config.num_heads, config.epsilon_end, config.gamma) == (
        128,
        1,
        0.2,
        0.7,
    )
    back = presets.resolve(file, {"algorithm": "bootstrapped"})
    assert (back.num_heads, back.prior_scale, back.epsilon_start) == (20, 5, 0)


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_resolved_settings_are_valid_as_a_file(preset, tmp_path):
    for algorithm in choices("algorithm"):
        typed = {"preset": preset, "algorithm": algorithm, "env_args": ["a=1", 'b=x"y']}
        config = presets.resolve(typed | {"label": 'é "$1"\n'})
        settings.write(tmp_path / "config.toml", config)
        assert presets.resolve(settings.read(tmp_path / "config.toml")) == config


def test_environment_arguments_are_typed_and_merged():
    flags = {"env_args": ["slippery=False", "map-name=8x8", "p=0.5"]}
    config = presets.resolve({"env_args": {"p": 1, "kept": [1]}}, flags)
    assert dict(config.env_args) == {"slippery": False, "map_name": "8x8", "p": 0.5, "kept": [1]}


def test_large_integers_keep_every_digit():
    assert parse({"total_timesteps": "9_007_199_254_740_993"}) == {"total_timesteps": 2**53 + 1}
