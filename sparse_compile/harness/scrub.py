"""Takes host names, user names and absolute paths out of text that is about to be recorded."""

import getpass
import platform
import re
from pathlib import Path

from sparse_compile.harness.isolation import HARNESS, Layout

_PACKAGES = re.compile(r"(?<![\w.])/[^\s\"']*/(?:site|dist)-packages/")
_FOLDERS = re.compile(r"(?<![\w.:/)\]])/(?:[^\s/\"',:()]+/)+")
_ORDINARY_WORDS = ("root", "user", "main", "test", "worker", "runner", "localhost")


def scrub(text: str, layout: Layout) -> str:
    """A path within the project or a package keeps its inner part; any other only its last name."""
    roots = {*layout.roots, str(Path(layout.suites).parent), str(HARNESS.parents[1])}
    text = _PACKAGES.sub("", text)
    for root in sorted(roots - {"/"}, key=len, reverse=True):
        text = text.replace(f"{root}/", "")
    text = _FOLDERS.sub("", text)
    for name, stand_in in (platform.node(), "<host>"), (_user(), "<user>"):
        if len(name) > 2 and name not in _ORDINARY_WORDS:
            text = re.sub(rf"\b{re.escape(name)}\b", stand_in, text)
    return text


def without_credentials(text: str) -> str:
    """An index's or a repository's URL may hold a token."""
    return re.sub(r"(?<=://)(?!git@)[^/@\s]+@", "", text)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        return ""
