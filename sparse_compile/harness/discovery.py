"""Imports the suites and spells out their grids. Runs in a worker."""

import importlib
import inspect
import itertools
import pkgutil
import re
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from sparse_compile.harness.cases import Case, Entry, Mode, Size
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.suite import Suite, Variant, Where


@dataclass(frozen=True)
class Recipe:
    """An entry, with the objects that `build` is called with."""

    entry: Entry
    suite: type[Suite]
    shape: Any
    variant: Variant
    parameters: dict[str, Any]


def _label(value: object) -> str:
    if isinstance(value, tuple | list):
        return ("x" if all(isinstance(part, int) for part in value) else "-").join(map(_label, value))
    return str(value).removeprefix("torch.")


def _sizes(name: str, suite: type[Suite], axes: dict[str, list[Any]]) -> dict[Size, list[Where]]:
    if unknown := set(suite.sizes) - set(Size):
        raise UsageError(f"{name}.sizes has {unknown.pop()!r}; the sizes are {', '.join(Size)}")
    sizes = {
        size: [
            part if isinstance(part, Where) else Where(shape=[part])
            for part in suite.sizes.get(size, [Where()])
        ]
        for size in Size
    }
    for where in itertools.chain(*sizes.values()):
        for axis, values in where.axes.items():
            if strangers := [value for value in values if value not in axes.get(axis, [])]:
                raise UsageError(f"{name}.sizes names the {axis} {strangers[0]!r}, which the suite lacks")
    return sizes


def _check_axes(name: str, axes: dict[str, list[Any]]) -> None:
    for axis, values in axes.items():
        labels = Counter(map(_label, values))
        if not labels:
            raise UsageError(f"{name} has no {axis}; list at least one")
        for label, count in labels.items():
            if count > 1:
                raise UsageError(f"{name} lists the {axis} {label} twice")
            if " at 0x" in label:
                raise UsageError(f"{name}: the {axis} {label} has no lasting name; use numbers and strings")


def _variants(name: str, suite: type[Suite]) -> list[Variant]:
    variants = [Variant(v) if isinstance(v, str) else v for v in suite.variants]
    for variant in variants:
        if variant.known_failure is None:
            continue
        if variant.peer is None:
            raise UsageError(
                f"{name}: only a peer may have a known failure, and {variant.name} names no peer"
            )
        try:
            re.compile(variant.known_failure)
        except re.error as error:
            raise UsageError(f"{name}: the known failure of {variant.name} is not a regex: {error}") from None
    return variants


def _recipes(name: str, suite: type[Suite]) -> Iterator[Recipe]:
    """In the order of measuring: the variants of one contest are neighbours."""
    if taken := {"shape", "variant", "mode", "device"} & set(suite.parameters):
        raise UsageError(f"{name}.parameters cannot have one called {taken.pop()!r}")
    variants = {variant.name: variant for variant in _variants(name, suite)}
    axes: dict[str, list[Any]] = {
        "shape": list(suite.shapes),
        **{axis: list(values) for axis, values in suite.parameters.items()},
        "mode": list(Mode),
        "variant": [getattr(variant, "name", variant) for variant in suite.variants],
    }
    _check_axes(name, axes)
    sizes = _sizes(name, suite, axes)

    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        shape, variant = point["shape"], variants[point["variant"]]
        parameters = {axis: point[axis] for axis in suite.parameters}
        parts = shape if isinstance(shape, tuple | list) else [shape]
        numbers = [part if isinstance(part, int | float) else _label(part) for part in parts]
        case = Case(
            suite=name,
            version=suite.version,
            shape=_label(shape),
            parameters=tuple((axis, _label(value)) for axis, value in parameters.items()),
            variant=variant.name,
            mode=point["mode"],
            baseline=axes["variant"][0],
            peer=variant.peer,
            dimensions=dict(zip(suite.shape_names, numbers, strict=False)),
        )
        member = frozenset(size for size, parts in sizes.items() if any(point in where for where in parts))
        entry = Entry(case, member, suite.timeout, variant.cuda_only, variant.known_failure)
        yield Recipe(entry, suite, shape, variant, parameters)


def _import(name: str, folder: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)
        ]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(f"{name} does not import: {type(error).__name__}: {error}{place}") from None


def _module_recipes(module: ModuleType) -> Iterator[Recipe]:
    """A suite is a public subclass that the module defines and that has a `build`."""
    for name, value in list(vars(module).items()):
        is_ours = inspect.isclass(value) and issubclass(value, Suite) and value.__module__ == module.__name__
        if not is_ours or name.startswith("_"):
            continue
        full_name = ".".join([*module.__name__.split(".")[1:], name])
        if value.build is not Suite.build:
            yield from _recipes(full_name, value)
        elif value.shapes and value.variants and not value.__subclasses__():
            raise UsageError(f"{full_name} has no `build` method")


def _modules(name: str, folder: Path) -> Iterator[ModuleType]:
    yield (module := _import(name, folder))
    for child in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
        yield from _modules(child.name, folder)


def catalog(folder: Path) -> list[Entry]:
    return [recipe.entry for module in _modules(folder.name, folder) for recipe in _module_recipes(module)]


def find(folder: Path, case: Case) -> Recipe:
    """Imports only the case's own module, so that another suite's trouble is not this one's."""
    module = _import(".".join([folder.name, *case.suite.split(".")[:-1]]), folder)
    for recipe in _module_recipes(module):
        if recipe.entry.case == case:
            return recipe
    raise UsageError(f"{case} has left its suite since the run began")
