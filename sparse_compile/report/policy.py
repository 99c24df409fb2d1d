"""What counts as a change, and which regressions someone has accepted."""

import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path

import msgspec

from sparse_compile.harness import git
from sparse_compile.harness.errors import UsageError

TRAILER = "Accept-Regression"


@dataclass(frozen=True)
class Threshold:
    relative: float
    floor: float  # in seconds or bytes

    def at(self, old: float) -> float:
        """The logarithm of the least ratio that matters."""
        return math.log1p(max(self.relative, self.floor / old if old else math.inf))


@dataclass(frozen=True)
class Thresholds:
    time: Threshold = Threshold(0.05, 1e-6)  # where the CPU sets the pace
    gpu_time: Threshold = Threshold(0.015, 0.3e-6)  # where the GPU does
    peak_memory: Threshold = Threshold(0.01, 1024)
    compile_time: Threshold = Threshold(0.25, 1.0)

    def changed(self, name: str, **parts: float) -> "Thresholds":
        names = [field.name for field in fields(self)]
        if name not in names:
            raise UsageError(f"there is no threshold called {name!r}; choose from {', '.join(names)}")
        if unknown := parts.keys() - {"relative", "floor"}:
            raise UsageError(f"the threshold {name} has {unknown.pop()!r}; it takes `relative` and `floor`")
        if not all(0 <= value < math.inf for value in parts.values()):
            raise UsageError(f"the threshold {name} must be a number from 0 up")
        return replace(self, **{name: replace(getattr(self, name), **parts)})


def thresholds(configured: object, options: Iterable[str] = ()) -> Thresholds:
    """The defaults, then asv.conf.json's `thresholds`, then options such as `time=10%`."""
    result = Thresholds()
    try:
        for name, parts in msgspec.convert(configured, dict[str, dict[str, float]]).items():
            result = result.changed(name, **parts)
    except msgspec.ValidationError as error:
        raise UsageError(
            f'`thresholds` in asv.conf.json must be like {{"time": {{"relative": 0.1}}}}: {error}'
        ) from None
    for option in options:
        if not (found := re.fullmatch(r"(\w+)=(\d+\.?\d*|\.\d+)%", option)):
            raise UsageError(f"--threshold {option!r} must be like time=10%")
        result = result.changed(found[1], relative=float(found[2]) / 100)
    return result


@dataclass(frozen=True)
class Acceptance:
    pattern: str
    reason: str

    @classmethod
    def parse(cls, text: str) -> "Acceptance":
        pattern, _, reason = (part.strip() for part in text.partition(": "))
        if not pattern or not reason:
            raise UsageError(
                f"accepting a regression takes its name and a reason, as in 'CASE: why', not {text!r}"
            )
        return cls(pattern, reason)

    def covers(self, name: str) -> bool:
        """The pattern is part of the name as it is printed, or else a regex."""
        with contextlib.suppress(re.error):
            if re.search(self.pattern, name):
                return True
        return self.pattern in name


def written_acceptances(repo: Path, old: str, new: str) -> list[Acceptance]:
    """A trailer holds for the commits that are being compared, and lapses once they are merged."""
    return [Acceptance.parse(text) for text in git.trailers(repo, old, new, TRAILER)]
