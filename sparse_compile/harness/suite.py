"""How a suite declares its grid of cases."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from sparse_compile.harness.errors import Unsupported
from sparse_compile.harness.workload import Workload


@dataclass(frozen=True)
class Variant:
    """One contender. A plain string in `Suite.variants` is a variant with just a name."""

    name: str
    _: KW_ONLY
    peer: str | None = None  # whose code it is, unless the project's own
    needs: str | None = None  # "module" or "module:name"; without it the case is unsupported
    install: str | None = None  # the command that provides `needs`
    cuda_only: bool = False
    known_failure: str | None = None  # a regex: a failure whose reason matches does not fail the run


class Where:
    """Part of a grid: the cases whose `shape`, `variant`, `mode` or parameter is among those given.

    Each keyword takes a list of values, or one value.
    """

    def __init__(self, **axes: object) -> None:
        self.axes = {axis: value if isinstance(value, list) else [value] for axis, value in axes.items()}

    def __contains__(self, point: Mapping[str, object]) -> bool:
        return all(point[axis] in values for axis, values in self.axes.items())


class Suite:
    """A grid of shapes x parameters x variants, each measured in every mode. Subclasses define `build`."""

    shapes: Sequence[Any] = ()
    variants: Sequence[str | Variant] = ()  # the first is the baseline of every speed-up
    parameters: Mapping[str, Sequence[Any]] = {}  # further axes, passed to `build` by keyword
    shape_names: Sequence[str] = ()  # a name for each number of a shape: the columns of exported tables
    sizes: Mapping[str, Sequence[Any]] = {}  # size -> shapes or `Where`s; a size left out has every case
    imports: Sequence[str] = ()  # slow modules that `build` uses: workers import them side by side
    timeout: float = 600  # seconds a case
    version: int = 1  # raise it when the workload changes meaning: earlier results stop being compared

    def build(self, *arguments: Any, **parameters: Any) -> Workload:
        """Called as `build(shape, variant, device, **parameters)`, with torch's generators seeded."""
        raise NotImplementedError


def require(api: str, install: str | None = None) -> Any:
    """Imports "module" or "module:name". If this stack or commit lacks it, the case is unsupported."""
    module_name, _, attribute = api.partition(":")
    lacking = Unsupported(
        f"needs {api.replace(':', '.')}, " + (f"from: {install}" if install else "which is absent")
    )
    try:
        found = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # it is there, and broken
        raise lacking from None
    for name in filter(None, attribute.split(".")):
        if not hasattr(found, name):
            raise lacking
        found = getattr(found, name)
    return found
