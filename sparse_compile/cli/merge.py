"""`sparse-compile merge`."""

import argparse
import os

from sparse_compile.cli import common, publishing
from sparse_compile.harness import exchange


def main(args: argparse.Namespace) -> int:
    project = common.project_of(args)
    folder = args.into or project.records
    merged = exchange.merge(args.sources, folder, project.results / ".merge.lock", common.say)
    print(
        f"Added {merged.added} records of {', '.join(merged.machines)} to {os.path.relpath(folder)}; "
        f"{merged.known} were there already."
    )
    if merged.added:
        publishing.publish(project)
    return 0
