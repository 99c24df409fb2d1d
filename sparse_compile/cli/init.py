"""`sparse-compile init`."""

import argparse
import json
from pathlib import Path

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import CONFIG_NAMES

_TEMPLATES = Path(__file__).with_name("templates")
_IGNORE_ALL = "*\n!.gitignore\n"


def main(args: argparse.Namespace) -> int:
    folder: Path = args.folder
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    settings = json.loads((_TEMPLATES / "asv.conf.json").read_text())
    for name in CONFIG_NAMES:
        if (folder / name).exists():
            needed = json.dumps({key: settings[key] for key in ("plugins", "environment_type")})[1:-1]
            raise UsageError(f"{name} exists already, so nothing was written; for suites it needs {needed}")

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
    files["asv.conf.json"] = json.dumps(settings, indent=2) + "\n"

    for name, text in files.items():
        if (path := folder / name).exists():
            print(f"kept  {name}")
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            print(f"wrote {name}")
    print("Commit these, then measure with `sparse-compile run`.")
    return 0
