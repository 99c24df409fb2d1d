"""Cases, as the parent process knows them, and the choice among them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from sparse_compile.harness.errors import UsageError


class Mode(StrEnum):
    EAGER = "eager"
    CUDAGRAPH = "cudagraph"
    MAX_AUTOTUNE = "max-autotune"


class Size(StrEnum):
    SMOKE = "smoke"
    QUICK = "quick"
    FULL = "full"

    @staticmethod
    def default_for(device: str) -> "Size":
        return Size.QUICK if device == "cuda" else Size.SMOKE


@dataclass(frozen=True)
class Case:
    suite: str  # module.Class, within the benchmark folder
    version: int
    shape: str
    parameters: tuple[tuple[str, str], ...]
    variant: str
    mode: Mode

    # These describe the case, and may be edited without making it another one.
    baseline: str = field(compare=False)  # the variant that speed-ups are over
    peer: str | None = field(compare=False)
    dimensions: dict[str, int | float | str] = field(compare=False)  # the shape, by `Suite.shape_names`

    @property
    def axes(self) -> dict[str, str]:
        return {
            "shape": self.shape,
            **dict(self.parameters),
            "variant": self.variant,
            "mode": self.mode.value,
        }

    @property
    def contest(self) -> "Case":
        """The same for all the variants that are compared with each other: their baseline's case."""
        return replace(self, variant=self.baseline)

    def __str__(self) -> str:
        return f"{self.suite}({', '.join(self.axes.values())})"


@dataclass(frozen=True)
class Entry:
    """A case, with what its suite says about running it."""

    case: Case
    sizes: frozenset[Size]
    timeout: float
    cuda_only: bool
    known_failure: str | None

    def obstacle(self, device: str) -> str | None:
        """Why the case is unsupported on `device`, where that is known without building it."""
        if device != "cuda" and self.case.mode is Mode.CUDAGRAPH:
            return "CUDA graphs need a GPU"
        if device != "cuda" and self.cuda_only:
            return "this variant needs a GPU"
        return None


def matcher(patterns: Sequence[str], modes: Sequence[Mode]) -> Callable[[Case], bool]:
    """Takes the cases that match any of the patterns and any of the modes. None given is all."""
    try:
        regexes = [re.compile(pattern) for pattern in patterns or [""]]
    except re.error as error:
        raise UsageError(f"-b {error.pattern!r} is not a regular expression: {error}") from None
    return lambda case: case.mode in (modes or list(Mode)) and any(r.search(str(case)) for r in regexes)


def select(
    catalog: Sequence[Entry], size: Size, patterns: Sequence[str], modes: Sequence[Mode]
) -> list[Entry]:
    """The cases of a size that match any of the patterns and modes. Never empty."""
    matches = matcher(patterns, modes)
    matching = [entry for entry in catalog if matches(entry.case)]
    if chosen := [entry for entry in matching if size in entry.sizes]:
        return chosen

    asked = " ".join([*(f"-b {pattern!r}" for pattern in patterns), *(f"--mode {mode}" for mode in modes)])
    elsewhere = [f"--size {other}" for other in Size if any(other in entry.sizes for entry in matching)]
    cure = f"{' or '.join(elsewhere)} has some" if elsewhere else "--list shows the cases"
    raise UsageError(f"no case of size {size} {f'matches {asked}' if asked else 'exists'}; {cure}")
