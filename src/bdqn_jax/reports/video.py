"""An episode as a video file."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import files

FRAMES_PER_SECOND = 30
OPTIONS: dict[str, dict[str, Any]] = {
    ".mp4": {"fps": FRAMES_PER_SECOND, "macro_block_size": 2, "ffmpeg_log_level": "error"},
    ".gif": {"duration": 1000 / FRAMES_PER_SECOND, "loop": 0},
}


@contextlib.contextmanager
def recording(output: files.PathLike | None) -> Iterator[Callable[[np.ndarray], None] | None]:
    """A function that adds a frame to the video; None if no video is wanted."""
    if output is None:
        yield None
        return
    import imageio.v2 as imageio

    path = files.local_path(output)
    if path.suffix.lower() not in OPTIONS:
        raise BdqnError(f"Cannot write a video named {path.name}. End it in .mp4 or .gif.")
    with file_errors(f"write {path}"), contextlib.ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        writers: list[Any] = []

        def add(frame: np.ndarray) -> None:
            if frame.ndim not in (2, 3):
                raise BdqnError(
                    "The environment draws no pictures. Make it with render_mode='rgb_array', "
                    "or leave out the video."
                )
            if not writers:  # Only now, so that a failure leaves an older video alone.
                writer = imageio.get_writer(path, **OPTIONS[path.suffix.lower()])
                writers.append(stack.enter_context(writer))
            # JAX warns of any fork, though this one only starts ffmpeg.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                writers[0].append_data(frame)

        yield add
