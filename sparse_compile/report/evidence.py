"""What rounds say about the ratio of new to old. The unit of evidence is a round, which is a process."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special

from sparse_compile.harness.metrics import log_ratios, logarithm, median_error


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of new / old."""

    value: float
    error: float = math.inf  # the standard error
    freedom: float = 1

    def bounds(self, risk: float) -> tuple[float, float]:
        """The truth is beyond either with that probability."""
        margin = float(special.stdtrit(self.freedom, 1 - risk)) * self.error
        return self.value - margin, self.value + margin


def _mean_of_rounds(values: Sequence[float], least_deviation: float = 0) -> Estimate:
    """Yuen's trimmed mean: from eight rounds on, one stray process at either end counts for nothing."""
    count, cut = len(values), len(values) // 8
    if count == 1:
        return Estimate(values[0])
    kept = sorted(values)[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    deviation = max(statistics.stdev(winsorized), least_deviation)
    error = deviation * math.sqrt((count - 1) / (len(kept) * (len(kept) - 1)))
    return Estimate(statistics.fmean(kept), error, len(kept) - 1)


def paired(old: Sequence[Sequence[float]], new: Sequence[Sequence[float]]) -> Estimate:
    """Takes each round's samples, where a sample of either side was taken right beside the other's.

    A few rounds can agree by luck, so they are never believed to agree better than their own turns do.
    """
    rounds = [log_ratios(*samples) for samples in zip(old, new, strict=True)]
    within = statistics.median(map(median_error, rounds))
    return _mean_of_rounds([statistics.median(turns) for turns in rounds], within)


def unpaired(old: Sequence[Sequence[float]], new: Sequence[Sequence[float]]) -> Estimate:
    """Welch's comparison of the rounds' medians."""
    before, after = (_mean_of_rounds([logarithm(statistics.median(r)) for r in side]) for side in (old, new))
    variance = before.error**2 + after.error**2
    if variance in (0, math.inf):
        return Estimate(after.value - before.value, variance)
    freedom = variance**2 / sum(side.error**4 / side.freedom for side in (before, after))
    return Estimate(after.value - before.value, math.sqrt(variance), freedom)
