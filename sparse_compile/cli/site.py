"""`sparse-compile site`."""

import argparse
import os

from sparse_compile.cli import common
from sparse_compile.report import site


def main(args: argparse.Namespace) -> int:
    project = common.project_of(args)
    folder = args.output or project.html
    site.write(project, folder, common.thresholds_of(args, project), args.range, common.say)
    print(f"Site: {os.path.relpath(folder / 'index.html')}")
    return 0
