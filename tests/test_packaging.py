import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.tasks import TINY, flags

ROOT = Path(__file__).parents[1]


def test_heavy_libraries_wait_until_they_are_used():
    script = """
import sys, bdqn_jax.api, jax, rlax
assert not {"distrax", "tensorflow_probability", "google.cloud.storage"} & {*sys.modules}
assert rlax.softmax().probs(jax.numpy.ones(2))[0] == 0.5 and sys.modules["distrax"].__file__
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_built_wheel_trains_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"bdqn_jax"}
    script = "import sys, bdqn_jax.cli as cli; print(cli.__file__); sys.exit(cli.main())"
    out = subprocess.check_output(
        [sys.executable, "-c", script, "train", "DeepSea-5", *flags(TINY)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert out.startswith(str(tmp_path / "site")) and "Saved in" in out
