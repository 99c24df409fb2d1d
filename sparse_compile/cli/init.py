"""`sparse-compile init`."""

import argparse
import json
from pathlib import Path

from sparse_compile.harness.checkouts import build_requirements
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.interpreter import Interpreter
from sparse_compile.harness.project import CONFIG_NAMES
from sparse_compile.harness.scrub import without_credentials

_TEMPLATES = Path(__file__).with_name("templates")
_IGNORE_ALL = "*\n!.gitignore\n"
_REQUIREMENTS = "benchmarks/requirements.txt"


def _project_files(folder: Path, settings: dict[str, object]) -> dict[str, str]:
    settings["project"] = folder.resolve().name
    files = {
        "benchmarks/__init__.py": "",
        "benchmarks/mlp.py": (_TEMPLATES / "mlp.py").read_text(),
        ".asv/.gitignore": _IGNORE_ALL,
    }
    # Publishing empties the site's folder, and setuptools takes an html/ beside a package for a second one.
    is_flat_package = (folder / "pyproject.toml").exists() and not (folder / "src").is_dir()
    if is_flat_package or any((folder / "html").glob("[!.]*")):
        settings["html_dir"] = ".asv/html"
    else:
        files["html/.gitignore"] = _IGNORE_ALL
    return files | {"asv.conf.json": json.dumps(settings, indent=2) + "\n"}


def _workflow_files(folder: Path) -> dict[str, str]:
    """sparse-compile is on no index, so a bare name would install a stranger's package, or none."""
    packages = Interpreter().packages
    origin = getattr(packages.get("sparse-compile"), "origin", None) or {}
    lines = ["# What the workflows install, from the top of the repository."]
    lines += [f"torch=={packages['torch'].version.partition('+')[0]}"] if "torch" in packages else []
    lines += ["--editable ."] * (build_requirements(folder) is not None)
    if "vcs_info" in origin and not origin["url"].startswith("file:"):
        url = without_credentials(origin["url"])
        lines.append(f"sparse-compile @ git+{url}@{origin['vcs_info']['commit_id']}")
    else:
        lines.append("# sparse-compile @ git+URL@COMMIT")
        if not (folder / _REQUIREMENTS).exists():
            print(f"In {_REQUIREMENTS}, fill in where the workflows can get sparse-compile.")
    files = {f".github/workflows/{path.name}": path.read_text() for path in sorted(_TEMPLATES.glob("*.yml"))}
    return files | {_REQUIREMENTS: "\n".join(lines) + "\n"}


def main(args: argparse.Namespace) -> int:
    folder: Path = args.folder
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    settings = json.loads((_TEMPLATES / "asv.conf.json").read_text())
    existing = [name for name in CONFIG_NAMES if (folder / name).exists()]
    if existing and not args.workflows:
        needed = json.dumps({key: settings[key] for key in ("plugins", "environment_type")})[1:-1]
        raise UsageError(
            f"{existing[0]} exists already, so nothing was written; for suites it needs {needed}"
        )

    files = {} if existing else _project_files(folder, settings)
    for name, text in (files | (_workflow_files(folder) if args.workflows else {})).items():
        if (path := folder / name).exists():
            print(f"kept  {name}")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            print(f"wrote {name}")
    print("Commit these, then measure with `sparse-compile run`.")
    return 0
