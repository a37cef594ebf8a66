"""Statistics over seeds, with percentile-bootstrap intervals (Agarwal et al. 2021)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

RESAMPLES = 2_000
BATCH_VALUES = 2**21


class Estimate(NamedTuple):
    """A statistic and its interval. One seed has no spread, so its interval is NaN."""

    value: Any
    low: Any
    high: Any


def interval(
    *strata: Any, statistic: Callable[..., Any] = np.mean, confidence: float = 0.95
) -> Estimate:
    """A statistic of samples whose first axis is seeds, resampling n of n within each.

    It is called as `statistic(*strata, axis=-1)`, with the seeds last.
    """
    samples = [np.moveaxis(np.asarray(stratum, float), 0, -1) for stratum in strata]
    value = statistic(*samples, axis=-1)
    varied = [number for number, sample in enumerate(samples) if sample.shape[-1] > 1]
    if not varied:
        return Estimate(value, value * np.nan, value * np.nan)

    def resampled(*drawn: np.ndarray, axis: int) -> Any:
        """SciPy refuses a stratum of one seed, so those are put back here."""
        shape = (*drawn[0].shape[:-1], 1)  # Any axis of resamples comes just before the seeds'.
        whole = [
            np.broadcast_to(x[..., :1, None] if len(shape) > x.ndim else x[..., :1], shape)
            for x in samples
        ]
        for number, sample in zip(varied, drawn, strict=True):
            whole[number] = sample
        return statistic(*whole, axis=axis)

    result = scipy.stats.bootstrap(
        [samples[number] for number in varied],
        resampled,
        n_resamples=RESAMPLES,
        batch=max(1, BATCH_VALUES // sum(sample.size for sample in samples)),
        vectorized=True,
        axis=-1,
        confidence_level=confidence,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)


def interquartile_mean(*tasks: np.ndarray, axis: int = -1) -> Any:
    """The mean of the middle half of all tasks' scores."""
    return scipy.stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that a seed of ours beats one of theirs on a random task. A tie counts half."""

    def chance(*samples: np.ndarray, axis: int) -> Any:
        pairs = zip(samples[: len(ours)], samples[len(ours) :], strict=True)
        return np.mean([_beats(x, y) for x, y in pairs], axis=0)

    return interval(*ours, *theirs, statistic=chance)


def _beats(x: np.ndarray, y: np.ndarray) -> Any:
    """Mann and Whitney's U, as a share of all pairs."""
    ranks, count = scipy.stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1), x.shape[-1]
    return (ranks[..., :count].mean(axis=-1) - (count + 1) / 2) / y.shape[-1]
