"""How a stack is asked for: pins, and the `stacks` of asv.conf.json."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import commit_of
from sparse_compile.harness.project import Project

INSTALLED = "installed"  # the name of the stack that runs the command


@dataclass(frozen=True)
class Pin:
    """A requirement as pip takes it, or NAME@FOLDER[@REVISION] for a git checkout."""

    name: str
    requirement: str
    specifier: SpecifierSet
    checkout: Path | None = None
    commit: str | None = None  # of the checkout; None for its working tree

    @classmethod
    def parse(cls, text: str, folder: Path) -> "Pin":
        """Paths are relative to `folder`."""
        if found := re.fullmatch(r"([A-Za-z0-9][\w.-]*)\s*@\s*(?![\w+]+://)(\S.*)", text.strip()):
            return cls._local(canonicalize_name(found[1]), found[2], folder)
        try:
            wanted = Requirement(text)
        except InvalidRequirement as error:
            raise UsageError(f"{text!r} is not a pin: {str(error).splitlines()[0]}") from None
        return cls(canonicalize_name(wanted.name), str(wanted), wanted.specifier)

    @classmethod
    def _local(cls, name: str, place: str, folder: Path) -> "Pin":
        whole, (before, _, revision) = (folder / Path(place).expanduser()).resolve(), place.rpartition("@")
        if whole.is_file():
            return cls(name, f"{name} @ {whole.as_uri()}", SpecifierSet())
        if whole.is_dir():
            commit_of(whole, "HEAD")
            return cls(name, f"{name}@{whole}", SpecifierSet(), whole)
        if before and (checkout := (folder / Path(before).expanduser()).resolve()).is_dir():
            return cls.at(name, checkout, commit_of(checkout, revision))
        raise UsageError(f"{name}@{place} names no wheel and no git checkout")

    @classmethod
    def at(cls, name: str, checkout: Path, commit: str) -> "Pin":
        return cls(name, f"{name}@{checkout}@{commit}", SpecifierSet(), checkout, commit)

    @property
    def version(self) -> str | None:
        """The one version that it allows."""
        exact = (s.version for s in self.specifier if s.operator in ("==", "===") and "*" not in s.version)
        return next(exact, None)

    @property
    def floats(self) -> bool:
        """Whether it may mean other code tomorrow."""
        return self.version is None and self.commit is None

    def admits(self, version: str) -> bool:
        return self.specifier.contains(version, prereleases=True)


@dataclass(frozen=True)
class Index:
    """Where packages come from, beyond uv's own settings."""

    urls: tuple[str, ...] = ()  # searched before the default index
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    prerelease: bool = False

    def __or__(self, other: "Index") -> "Index":
        return Index(
            self.urls + other.urls,
            self.find_links + other.find_links,
            self.no_index or other.no_index,
            self.prerelease or other.prerelease,
        )


@dataclass(frozen=True)
class Layer:
    """Pins over an interpreter. A stack is a sequence of these, and the empty one is the installed stack."""

    pins: tuple[Pin, ...] = ()
    python: str | None = None  # a path or a version; by default, the layer below
    index: Index = Index()
    build_env: tuple[tuple[str, str], ...] = ()


Layers = tuple[Layer, ...]


class _Configured(msgspec.Struct, forbid_unknown_fields=True):
    pins: list[str] = []
    python: str | None = None
    base: str | None = None
    index: list[str] | str = []
    find_links: list[str] | str = []
    no_index: bool = False
    prerelease: bool = False
    build_env: dict[str, str] = {}
    on_request: bool = False


def locate(places: list[str] | str, folder: Path) -> tuple[str, ...]:
    """URLs as they are, and paths made absolute. Links stay: a virtual environment's python is one."""
    listed = [places] if isinstance(places, str) else places
    return tuple(p if "://" in p else os.path.normpath(folder / Path(p).expanduser()) for p in listed)


class NamedStacks:
    def __init__(self, project: Project) -> None:
        self._folder, self._stacks = project.folder, {INSTALLED: _Configured(on_request=True)}
        listed = getattr(project.conf, "stacks", {})
        if not isinstance(listed, dict):
            raise UsageError('`stacks` in asv.conf.json must map names to stacks: {"old": {"pins": [...]}}')
        for name, settings in listed.items():
            if not re.fullmatch(r"\w[\w.+-]*", name) or name == "all":
                raise UsageError(f"a stack cannot be called {name!r}; use letters, digits, dots and dashes")
            try:
                self._stacks[name] = msgspec.convert(settings, _Configured)
            except msgspec.ValidationError as error:
                raise UsageError(f"the stack {name} in asv.conf.json: {error}") from None

    @property
    def names(self) -> list[str]:
        return list(self._stacks)

    @property
    def defaults(self) -> list[str]:
        """What `asv run` goes over, unless it is told otherwise."""
        return [name for name, stack in self._stacks.items() if not stack.on_request] or [INSTALLED]

    def layers(self, name: str, above: tuple[str, ...] = ()) -> Layers:
        if name not in self._stacks:
            raise UsageError(f"asv.conf.json has no stack called {name!r}; it has {', '.join(self.names)}")
        if name in above:
            raise UsageError(f"the stack {name} in asv.conf.json is its own base")
        stack, folder = self._stacks[name], self._folder
        if stack.base and stack.python:
            raise UsageError(f"the stack {name} in asv.conf.json has both `base` and `python`; keep one")
        layer = Layer(
            tuple(Pin.parse(pin, folder) for pin in stack.pins),
            locate(stack.python, folder)[0] if stack.python and "/" in stack.python else stack.python,
            Index(
                locate(stack.index, folder),
                locate(stack.find_links, folder),
                stack.no_index,
                stack.prerelease,
            ),
            tuple(stack.build_env.items()),
        )
        below = self.layers(stack.base, (*above, name)) if stack.base else ()
        return (*below, layer) if layer.pins or layer.python else below
