"""The site's folder. Data is written as scripts: from file://, a page can load nothing else."""

import hashlib
import re
import secrets
import shutil
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path
from typing import Self

import jinja2
import msgspec

from sparse_compile.harness.asv_site import ASV_PAGE
from sparse_compile.harness.errors import UsageError

PAGES = {
    "overview": ("index.html", "Overview"),
    "history": ("history.html", "History"),
    "compare": ("compare.html", "Compare"),
    "support": ("support.html", "Support"),
    "sweeps": ("sweeps.html", "Sweeps"),
}
_ASSETS = "sparse-compile"
_MARK = b'<meta name="generator" content="sparse-compile">'
_HERE = Path(__file__).parent


def short_name(*parts: object) -> str:
    """For files and addresses: the same in every publishing, and free of any user's text."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Output:
    """The pages that are there stay whole until the new ones are."""

    def __init__(self, folder: Path) -> None:
        for name, _ in PAGES.values():
            if (folder / name).exists() and _MARK not in (folder / name).read_bytes():
                raise UsageError(
                    f"{folder / name} is not one of our pages; name another folder, or, if it is asv's, "
                    "run `asv publish`"
                )
        if (folder / _ASSETS).exists() and not (folder / _ASSETS / "data/catalog.js").is_file():
            raise UsageError(f"{folder / _ASSETS} is not part of a site; name another folder")
        self._folder, self._edition = folder, secrets.token_hex(4)
        self._staging = folder / f".staging-{self._edition}"

    def __enter__(self) -> Self:
        (self._staging / _ASSETS / "data").mkdir(parents=True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            shutil.rmtree(self._folder / _ASSETS, ignore_errors=True)
            for path in self._staging.iterdir():
                path.replace(self._folder / path.name)
        shutil.rmtree(self._staging)

    def data(self, name: str, value: object) -> None:
        assert re.fullmatch(r"[a-z0-9-]+", name)
        script = b'receive("%b",%b)' % (name.encode(), msgspec.json.encode(value))
        (self._staging / _ASSETS / "data" / f"{name}.js").write_bytes(script)

    def pages(self, **context: object) -> None:
        assets = self._staging / _ASSETS
        for path in (_HERE / "static").iterdir():
            shutil.copyfile(path, assets / path.name)
        plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
        (assets / "plotly.min.js").write_bytes(plotly.read_bytes())

        loader = jinja2.FileSystemLoader(_HERE / "templates")
        templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        context |= {
            "pages": PAGES,
            "assets": _ASSETS,
            "edition": self._edition,  # in each address, so that a browser's cache mixes no two editions
            "published": datetime.now(UTC),
            "asv_page": ASV_PAGE if (self._folder / ASV_PAGE).is_file() else None,
        }
        for page, (name, title) in PAGES.items():
            text = templates.get_template(f"{page}.html").render(context, page=page, title=title)
            (self._staging / name).write_text(text, encoding="utf-8", errors="replace")
