import os
import tempfile

import hypothesis
import pytest

# Compiling is most of the suite's time, and many tests and their subprocesses share programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", tempfile.gettempdir() + "/bdqn-tests-jax")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# On a GPU, the workers share its memory, and products must be as exact as their NumPy oracles.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "float32")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def bdqn_command(capsys):
    """Runs the command line in this process, and gives (status, stdout, stderr)."""
    from bdqn_jax.cli import main

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run
