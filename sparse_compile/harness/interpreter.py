"""A Python that workers can run on, and the packages that it has."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sparse_compile.harness.errors import BuildError
from sparse_compile.harness.isolation import HARNESS


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    requires: list[str]
    extras: list[str]
    entry_points: str
    origin: dict[str, Any] | None  # its direct_url.json, unless it came from an index


@dataclass(frozen=True)
class _Probed:
    path: list[str]
    packages: list[Package]


@dataclass(frozen=True)
class Interpreter:
    python: str = sys.executable
    labels: dict[str, str] = field(default_factory=dict)  # the version of each pinned package

    @property
    def environment(self) -> dict[str, str]:
        """PYTHONPATH belongs to the interpreter that runs the command: elsewhere it would hide the pins."""
        is_own = self.python == sys.executable
        return {name: value for name, value in os.environ.items() if is_own or name != "PYTHONPATH"}

    @functools.cached_property
    def _probed(self) -> _Probed:
        try:
            command = [self.python, "-P", str(HARNESS / "probe.py")]
            done = subprocess.run(command, env=self.environment, capture_output=True, check=True)
            return msgspec.json.decode(done.stdout, type=_Probed)
        except (OSError, subprocess.CalledProcessError, msgspec.DecodeError):
            raise BuildError(f"{self.python} does not run as Python 3.11 or later") from None

    @property
    def path(self) -> list[str]:
        return self._probed.path

    @functools.cached_property
    def packages(self) -> dict[str, Package]:
        """Of two with one name, the one that an import finds."""
        return {canonicalize_name(package.name): package for package in reversed(self._probed.packages)}

    def has(self, requirement: str) -> bool:
        wanted = Requirement(requirement)
        if wanted.marker and not wanted.marker.evaluate():
            return True
        found = self.packages.get(canonicalize_name(wanted.name))
        return found is not None and wanted.specifier.contains(found.version, prereleases=True)
