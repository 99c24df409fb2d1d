"""Builds stacks with uv.

A layer is a virtual environment that holds only what its pins change, and finds the rest in the interpreter
below it. While uv resolves, each package from below has a stand-in there: metadata with no files. So uv keeps
what fits, even a build that no index has, and nothing below is ever touched.
"""

import contextlib
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from sparse_compile.harness.checkouts import build_requirements
from sparse_compile.harness.errors import BuildError
from sparse_compile.harness.git import git
from sparse_compile.harness.interpreter import Interpreter, Package
from sparse_compile.harness.pins import Layer, Layers, Pin
from sparse_compile.harness.scrub import without_credentials

_FORMAT = 1  # of a stack's folder
_LABELS = "labels.json"
_STAND_IN = "stand-in"
# torch looks for these beside itself.
_TORCH_RUNTIME = re.compile(r"nvidia-(?!ml-py)|cuda-|(pytorch-)?triton")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


def _export(pin: Pin, target: Path) -> str:
    """Copies a checkout, since building writes into the tree. Returns what tells this code from other."""
    assert pin.checkout is not None
    top = Path(git(pin.checkout, "rev-parse", "--show-toplevel"))
    commit = pin.commit or git(top, "rev-parse", "HEAD")
    git(top, "clone", "--quiet", "--shared", "--no-checkout", ".", str(target))
    git(target, "checkout", "--quiet", "--detach", commit)
    if pin.commit:
        return f"g{commit[:8]}"
    listings = (
        git(top, "diff", "HEAD", "--name-only", "--no-renames", "-z"),
        git(top, "ls-files", "--others", "--exclude-standard", "-z"),
    )
    changes = {}
    for name in sorted(filter(None, "\0".join(listings).split("\0"))):
        if (top / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            changes[name] = _digest(Path(shutil.copy(top / name, target / name)).read_bytes())
        elif not (top / name).exists():
            (target / name).unlink(missing_ok=True)
            changes[name] = "deleted"
    return f"g{commit[:8]}" + (f".edited{_digest(changes)[:8]}" if changes else "")


def _label(package: Package, mark: str | None) -> str:
    """The version, and for code from git the commit too: many commits share a version."""
    if commit := (package.origin or {}).get("vcs_info", {}).get("commit_id"):
        mark = f"g{commit[:8]}"
    return f"{package.version}{'.' if '+' in package.version else '+'}{mark}" if mark else package.version


def _outgrown(below: dict[str, Package], pinned: dict[str, str]) -> Iterator[str]:
    """Packages that refuse these versions, as torchvision does every torch but one. They have to move too."""
    for name, package in below.items():
        for text in package.requires if package.origin is None and name not in pinned else []:
            with contextlib.suppress(InvalidRequirement):
                wanted = Requirement(text)
                version = pinned.get(canonicalize_name(wanted.name))
                applies = version and (not wanted.marker or wanted.marker.evaluate({"extra": ""}))
                if version and applies and not wanted.specifier.contains(version, prereleases=True):
                    yield name


class _Build:
    """One layer, in a scratch folder."""

    def __init__(self, layer: Layer, below: Interpreter | None, scratch: Path) -> None:
        self._layer, self._below, self._scratch = layer, below, scratch
        self.folder = scratch / "stack"
        self._python = str(self.folder / "bin/python")
        self._stand_ins: dict[str, Path] = {}

    def _uv(self, *arguments: str) -> None:
        from uv import find_uv_bin

        environment = Interpreter(self._python).environment | dict(self._layer.build_env)
        done = subprocess.run(
            [find_uv_bin(), "--color=never", "--no-progress", "--quiet", *arguments],
            env=environment,
            cwd=self._scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()
            said = said if len(said) < 2000 else f"{said[:500]}\n...\n{said[-1500:]}"
            raise BuildError(without_credentials(f"uv cannot install {describe(self._layer)}:\n{said}"))

    def _install(self, requirements: Sequence[str], *options: str) -> None:
        index = self._layer.index
        self._uv(
            *("pip", "install", "--python", self._python, *options),
            *(f"--index={url}" for url in index.urls),
            *(f"--find-links={place}" for place in index.find_links),
            *["--no-index"] * index.no_index,
            *["--prerelease=allow"] * index.prerelease,
            *("--", *requirements),
        )

    def _stand_in(self, site: Path, name: str, package: Package) -> None:
        folder = self._stand_ins[name] = site / f"{name.replace('-', '_')}-{package.version}.dist-info"
        fields = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
        fields += [f"Requires-Dist: {text}" for text in package.requires]
        fields += [f"Provides-Extra: {text}" for text in package.extras]
        files = {"METADATA": "\n".join(fields) + "\n", _STAND_IN: ""}
        files["entry_points.txt"] = package.entry_points  # a build finds setuptools' own commands there
        files["RECORD"] = "".join(f"{folder.name}/{file},,\n" for file in [*files, "RECORD"])
        folder.mkdir()
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")

    def _stands_in(self, name: str) -> bool:
        return name in self._stand_ins and (self._stand_ins[name] / _STAND_IN).exists()

    def _remove_stand_ins(self, which: Callable[[str], object]) -> None:
        for name in filter(which, self._stand_ins):
            if self._stands_in(name):
                shutil.rmtree(self._stand_ins[name])

    def run(self) -> dict[str, str]:
        """Returns the labels of the pinned packages."""
        layer, below = self._layer, self._below
        python = below.python if below else str(layer.python)
        self._uv("venv", "--no-project", "--relocatable", "--python", python, str(self.folder))
        (site,) = self.folder.glob("lib/python*/site-packages")
        packages = below.packages if below else {}
        if below:
            lines = (f"import site; site.addsitedir({entry!a})\n" for entry in below.path)
            (site / "below.pth").write_text("".join(lines))
        # Another index may have another build of the installed version.
        fresh = {pin.name for pin in layer.pins if pin.version is None or layer.index.urls}
        for name in packages.keys() - fresh:
            self._stand_in(site, name, packages[name])

        requirements, options, marks = ["numpy"] * (below is None), [], {}
        for pin in layer.pins:
            if pin.checkout is None:
                requirements.append(pin.requirement)
                continue
            marks[pin.name] = _export(pin, tree := self._scratch / "sources" / pin.name)
            tree /= git(pin.checkout, "rev-parse", "--show-prefix")
            requirements.append(f"{pin.name} @ {tree.as_uri()}")
            # An extension of torch builds against the stack's torch, which has to be there first.
            options.append(f"--no-build-isolation-package={pin.name}")
            if first := [
                *(build_requirements(tree) or []),
                *(p.requirement for p in layer.pins if not p.checkout),
            ]:
                self._install(first)

        versions = {pin.name: pin.version for pin in layer.pins if pin.version}
        requirements += _outgrown(packages, versions)
        self._install(requirements, *options)
        if "torch" in packages and not self._stands_in("torch"):
            self._remove_stand_ins(_TORCH_RUNTIME.match)
            built = Interpreter(self._python).packages["torch"].version
            self._install([*requirements, *_outgrown(packages, {"torch": built})], *options)
        self._remove_stand_ins(lambda name: True)

        found = Interpreter(self._python).packages
        if missing := [pin for pin in layer.pins if pin.name not in found]:
            raise BuildError(f"{missing[0].requirement} installs nothing here")
        return {pin.name: _label(found[pin.name], marks.get(pin.name)) for pin in layer.pins}

    def contents(self) -> str:
        """A digest of the files that were installed, less those that tell when and from where."""
        records = sorted(self.folder.glob("lib/python*/site-packages/*.dist-info/RECORD"))
        lines = [line for record in records for line in record.read_bytes().splitlines()]
        return _digest([line for line in lines if not re.search(rb"\.dist-info/(?!METADATA)", line)])


def describe(layer: Layer) -> str:
    wanted = [*([f"Python {layer.python}"] if layer.python else []), *(pin.requirement for pin in layer.pins)]
    return without_credentials(", ".join(wanted))


def _ready(folder: Path, below: Interpreter | None) -> Interpreter:
    labels = msgspec.json.decode((folder / _LABELS).read_bytes(), type=dict[str, str])
    return Interpreter(str(folder / "bin/python"), (below.labels if below else {}) | labels)


def _lay(layer: Layer, below: Interpreter | None, cache: Path, say: Callable[[str], None]) -> Interpreter:
    beneath = below and (below.python, below.path, sorted((n, p.version) for n, p in below.packages.items()))
    pins = sorted(pin.requirement for pin in layer.pins)
    key = _digest(_FORMAT, beneath, pins, layer.python, layer.index, layer.build_env)
    floats = any(pin.floats for pin in layer.pins)
    if not floats and (cache / key).is_dir():
        return _ready(cache / key, below)

    say(f"Installing {describe(layer)}")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=".building") as scratch:
        build = _Build(layer, below, Path(scratch))
        labels = build.run()
        (build.folder / _LABELS).write_bytes(msgspec.json.encode(labels))
        folder = cache / (_digest(key, labels, build.contents()) if floats else key)
        try:
            build.folder.rename(folder)
        except OSError:
            if not folder.is_dir():  # or else the same is there already
                raise
    return _ready(folder, below)


def build(layers: Layers, cache: Path, say: Callable[[str], None]) -> Interpreter:
    """Pins that name one version or commit are installed once. Any others are resolved again each time."""
    interpreter = Interpreter()
    for layer in layers:
        below: Interpreter | None = interpreter
        if layer.python:
            below = Interpreter(layer.python) if "/" in layer.python else None
        interpreter = _lay(layer, below, cache, say) if layer.pins or below is None else below
    if layers and "torch" not in interpreter.packages:
        raise BuildError(f"the stack of {describe(layers[-1])} has no torch; pin one")
    return interpreter
