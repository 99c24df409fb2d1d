"""Prints what an interpreter has installed, as JSON. Run by path, in that interpreter."""

import json
import sys
from importlib import metadata
from pathlib import Path

if __name__ == "__main__":
    packages = [
        {
            "name": about["Name"],
            "version": about["Version"],
            "requires": found.requires or [],
            "extras": about.get_all("Provides-Extra") or [],
            "entry_points": found.read_text("entry_points.txt") or "",
            "origin": json.loads(found.read_text("direct_url.json") or "null"),
        }
        for found in metadata.distributions()
        if (about := found.metadata) and "Name" in about and "Version" in about
    ]
    json.dump({"path": [str(Path(entry).absolute()) for entry in sys.path], "packages": packages}, sys.stdout)
