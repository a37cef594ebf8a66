"""A run directory: where each file lives, who may write, and the logs that only grow."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from bdqn_jax.config import Config
from bdqn_jax.errors import BdqnError, file_errors
from bdqn_jax.runs import files, settings

PROBES, VISITS = "probes.jsonl", "visits.npz"


def events_name(seed: int) -> str:
    """A seed's TensorBoard log."""
    return f"tensorboard/seed-{seed}/events.out.tfevents.0"


def policy_name(seed: int, which: str) -> str:
    """A seed's last or best policy."""
    return f"policies/seed-{seed}-{which}.npz"


class Directory:
    """The folder of one run. It records no absolute path, so it can be moved."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.local_path(path).absolute()
        self.config_path, self.summary_path = self.path / "config.toml", self.path / "summary.json"
        self.lengths: dict[str, int] = {}
        """The bytes in each log."""

    @property
    def holds_run(self) -> bool:
        """Whether a run has started here."""
        return self.summary_path.exists()

    def config(self) -> Config:
        """The run's settings."""
        self.summary()
        return Config(**settings.read(self.config_path))

    def summary(self) -> dict[str, Any]:
        """The run's summary, as of its last save."""
        if not self.holds_run:
            raise BdqnError(f"{self.path} holds no run. Give the folder that bdqn train wrote.")
        return files.read_json(self.summary_path)

    @contextlib.contextmanager
    def locked(self, resume: bool) -> Iterator[None]:
        """Be the only writer. The operating system frees the lock if the process dies."""
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        with file_errors(f"use {self.path} as a run directory"):
            made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            names = {name for name in os.listdir(self.path) if not name.startswith(".")}
            ours = self.holds_run or Path(lock.lock_file).exists()
            if names and not (ours and (self.holds_run or names == {self.config_path.name})):
                raise BdqnError(f"{self.path} holds other files. Choose a new or empty folder.")
            try:
                lock.acquire()
            except filelock.Timeout:
                raise BdqnError(
                    f"{self.path} is in use by another process. Wait for it, or choose another."
                ) from None
        try:
            if self.holds_run and not resume:
                raise BdqnError(
                    f"{self.path} already holds a run. Add --resume to continue it, "
                    "or choose another run directory."
                )
            yield
        finally:
            unused = os.listdir(self.path) == [".lock"] if self.path.exists() else False
            if unused:  # The run was refused, and should leave no trace.
                Path(lock.lock_file).unlink()
            lock.release()
            with contextlib.suppress(OSError):
                for folder in made if unused else ():
                    folder.rmdir()

    def require_space(self, needed: int) -> None:
        """Refuse a run whose checkpoints cannot fit beside those that are there."""
        kept = sum(f.stat().st_size for f in self.path.glob("checkpoints/**/*") if f.is_file())
        free = shutil.disk_usage(self.path).free + kept
        if needed > free:
            raise BdqnError(
                f"Checkpoints may need {needed / 1e9:.2f} GB, but {self.path} has "
                f"{free / 1e9:.2f} GB free. Free some space, lower buffer_size, "
                "or set checkpoint_every to 0."
            )

    def append(self, name: str, data: bytes) -> None:
        """Add to a log. The first call for a name begins the file."""
        path = self.path / name
        with file_errors(f"write {path}"):
            if name not in self.lengths:
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if name in self.lengths else "wb") as file:
                file.write(data)
        self.lengths[name] = self.lengths.get(name, 0) + len(data)

    def sync_logs(self) -> None:
        """Put the logs on disk, before a checkpoint that vouches for them."""
        for path in (self.path / name for name in self.lengths):
            with file_errors(f"write {path}"), path.open("ab") as file:
                os.fsync(file.fileno())

    def roll_back(self, lengths: dict[str, int]) -> None:
        """Cut the logs back to a checkpoint's lengths. TensorBoard's may have been deleted."""
        for name, length in lengths.items():
            path = self.path / name
            if path.exists() and path.stat().st_size >= length:
                self.lengths[name] = length
            elif not name.startswith("tensorboard/"):
                raise BdqnError(f"{path} is shorter than the run left it. Restore it to resume.")
        for name, length in self.lengths.items():
            with file_errors(f"write {self.path / name}"):
                os.truncate(self.path / name, length)
