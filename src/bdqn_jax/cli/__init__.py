"""The `bdqn` command: parse, call, print. Results go to stdout, and progress to stderr."""

import os
import signal
import sys

from bdqn_jax.cli import parser
from bdqn_jax.errors import BdqnError, InterruptedRunError, LostProcessError


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    try:
        from bdqn_jax.cli import commands  # This brings JAX, which --help does not need.

        commands.run(arguments)
    except BdqnError as error:
        if os.environ.get("BDQN_TRACEBACK"):
            raise
        print(f"bdqn: {error}", file=sys.stderr, flush=True)
        if isinstance(error, LostProcessError):
            os._exit(1)  # At a normal exit JAX would wait for the dead process, and then abort.
        return 128 + error.signal_number if isinstance(error, InterruptedRunError) else 1
    except KeyboardInterrupt:
        print("bdqn: Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
