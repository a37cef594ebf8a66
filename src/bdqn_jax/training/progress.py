"""Progress on stderr: a live bar on a terminal or in a notebook, and otherwise a line at times."""

import contextlib
import datetime
import time
from collections.abc import Iterator

import rich.console
import rich.progress

from bdqn_jax.loops.schedule import Schedule
from bdqn_jax.settings.definitions import Config

LINE_SECONDS = 10


class Progress:
    """Shows speed, return, episode length, loss and time left."""

    def __init__(self, shown: bool) -> None:
        self._console = rich.console.Console(
            stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._live = shown and (self._console.is_terminal or self._console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
        )
        self._task = self._bar.add_task("compiling", total=None)
        self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        """Print a line of its own."""
        self._console.print(text)

    def announce(self, config: Config, placement: str) -> None:
        """Say what is about to be trained, and where."""
        task = f"{config.env} ({config.backend})" if config.env else config.dataset
        self.say(
            f"{task}: {config.algorithm}{' offline' * config.offline}, preset {config.preset}, "
            f"{config.num_seeds} seed(s), {placement}"
        )
        if config.single_copy:
            self.say("One copy of the environment serves training and evaluation in turn.")
        schedule = Schedule(config)
        if not schedule.updates_by(schedule.last_tick):
            self.say(f"It ends before any update: learning_starts is {config.learning_starts:,}.")

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """The time during which the bar is drawn."""
        with self._bar if self._live else contextlib.nullcontext():
            yield

    def update(
        self, step: int, total: int, speed: float, seeds: int, means: dict[str, float]
    ) -> None:
        """Report each seed's step, the `speed` of all `seeds`, and some named `means`."""
        left = datetime.timedelta(seconds=round(max(0, total - step) * seeds / speed))
        shown = "".join(f"  {k} {v:{'.1%' if k == 'new' else '.4g'}}" for k, v in means.items())
        text = f"{step:,}/{total:,} steps  {speed:,.0f} steps/s{shown}  {left} left"
        self._bar.update(self._task, description=text, completed=step, total=total)
        if not self._live and (step >= total or time.monotonic() > self._last_line + LINE_SECONDS):
            self._last_line = time.monotonic()
            self.say(text)
