"""`sparse-compile init`."""

import argparse
import json
from pathlib import Path

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.project import CONFIG_NAMES

_TEMPLATES = Path(__file__).with_name("templates")


def main(args: argparse.Namespace) -> int:
    folder: Path = args.folder
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder")
    settings = json.loads((_TEMPLATES / "asv.conf.json").read_text())
    for name in CONFIG_NAMES:
        if (folder / name).exists():
            needed = json.dumps({key: settings[key] for key in ("plugins", "environment_type")})[1:-1]
            raise UsageError(f"{name} exists already, so nothing was written; for suites it needs {needed}")

    files = {
        "asv.conf.json": json.dumps({**settings, "project": folder.resolve().name}, indent=2) + "\n",
        "benchmarks/__init__.py": "",
        "benchmarks/mlp.py": (_TEMPLATES / "mlp.py").read_text(),
        ".asv/.gitignore": "*\n!.gitignore\n",
        "html/.gitignore": "*\n!.gitignore\n",
    }
    if any((folder / "html").glob("[!.]*")):  # publishing empties the site's folder, so it must be ours
        files["asv.conf.json"] = files["asv.conf.json"].replace(
            '"html_dir": "html"', '"html_dir": ".asv/html"'
        )
        del files["html/.gitignore"]
    for name, text in files.items():
        if (path := folder / name).exists():
            print(f"kept  {name}")
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            print(f"wrote {name}")
    print("Commit these, then measure with `sparse-compile run`.")
    return 0
