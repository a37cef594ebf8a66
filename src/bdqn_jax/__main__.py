"""`python -m bdqn_jax` is the `bdqn` command."""

import sys

from bdqn_jax.cli import main

sys.exit(main())
