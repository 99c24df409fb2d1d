"""Makes a process import the project from one tree, and the harness and the suites from today's.

It is loaded by path, before any `sparse_compile` is, and so imports only the standard library. As a script,
`isolation.py LAYOUT SCRIPT [ARGUMENT...]` runs a script under that rule.
"""

import importlib.util
import json
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

HARNESS = Path(__file__).resolve().parent


def _own_needs() -> dict[str, str]:
    """The folders of the pure-Python modules that the harness needs, and that a stack need not have."""
    specs = (importlib.util.find_spec(name) for name in ("pynvml", "asv_runner"))
    return {
        s.name: str(Path(s.origin).parents[bool(s.submodule_search_locations)])
        for s in specs
        if s and s.origin
    }


class Layout(NamedTuple):
    roots: list[str]  # the import folders of the tree to measure
    names: list[str]  # the project's top-level modules, there or today
    suites: str  # today's benchmark folder
    lent: dict[str, str] = _own_needs()  # as the process that made the layout has them

    def owns(self, module: str) -> bool:
        is_harness = f"{module}.".startswith("sparse_compile.harness.")
        return module.partition(".")[0] in self.names and not is_harness

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "sparse_compile.harness":
            return PathFinder.find_spec(name, [str(HARNESS.parent)])
        if name in self.lent:
            return PathFinder.find_spec(name, [self.lent[name]])
        if name == Path(self.suites).name:
            return PathFinder.find_spec(name, [str(Path(self.suites).parent)])
        if not self.owns(name):
            return PathFinder.find_spec(name, [str(HARNESS.parents[1])]) if name == "sparse_compile" else None

        if spec := PathFinder.find_spec(name, path or self.roots):
            if (
                spec.submodule_search_locations is not None
            ):  # or a namespace package would grow along sys.path
                spec.submodule_search_locations = list(spec.submodule_search_locations)
            return spec
        if name == "sparse_compile":  # a commit from before the library still needs a home for the harness
            return ModuleSpec(name, None, is_package=True)
        if any(finder.find_spec(name, path) for finder in sys.meta_path if finder is not self):
            raise ModuleNotFoundError(f"No module named {name!r} in the measured commit", name=name)
        return None

    def install(self) -> None:
        sys.path[:0] = self.roots  # for the commit's entry points
        sys.meta_path.insert(0, self)

    def strays(self) -> list[str]:
        """The project's modules that were imported from elsewhere, in spite of this finder."""
        files = {
            name: vars(module).get("__file__")
            for name, module in list(sys.modules.items())
            if module and self.owns(name)
        }
        return [
            name
            for name, file in files.items()
            if file and not any(map(Path(file).is_relative_to, self.roots))
        ]


if __name__ == "__main__":
    Layout(*json.loads(sys.argv[1])).install()
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
