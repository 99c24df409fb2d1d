"""The `sparse-compile` command. Each subcommand's module is imported only when it runs."""

import importlib
import os
import sys
from collections.abc import Sequence

from sparse_compile.cli import options
from sparse_compile.harness.errors import UsageError

_AFTER_INTERRUPT = {
    "run": " Finished cases are kept; `sparse-compile run --resume` does the rest.",
    "share": " Finished cases are kept; `sparse-compile share --resume` does the rest.",
    "compare": " Finished rounds are kept; --stored judges them.",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = options.parser().parse_args(argv)
    args.words = list(sys.argv[1:] if argv is None else argv)  # for starting the same command again
    try:
        status = importlib.import_module(f"sparse_compile.cli.{args.command}").main(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `--list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:
        print(f"sparse-compile: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nInterrupted.{_AFTER_INTERRUPT.get(args.command, '')}", file=sys.stderr)
        return 130
