"""The `sparse-compile` command. Each subcommand's module is imported only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sparse_compile.harness.cases import Mode, Size
from sparse_compile.harness.errors import UsageError

_EXIT_STATUS = "Exit status: 0 all is well; 1 a case failed; 2 bad usage, or nothing was measured."


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparse-compile", description="Checked timings of PyTorch workloads."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="measure the working tree", epilog=_EXIT_STATUS)
    option = run.add_argument
    option(
        "-b", "--bench", action="append", default=[], metavar="REGEX", help="only matching cases; repeatable"
    )
    option("--size", choices=[size.value for size in Size], help="default: smoke on a CPU, quick on a GPU")
    option("--mode", action="append", default=[], choices=[mode.value for mode in Mode], help="repeatable")
    option("--device", choices=["cpu", "cuda"], help="default: cuda, if there is a GPU")
    option(
        "--rounds", type=_positive, metavar="N", help="measure each case in N fresh processes (default: 1)"
    )
    option("--reuse-caches", action="store_true", help="keep compiler caches: quicker, but no compile time")
    option("--resume", action="store_true", help="do the rest of the last interrupted run")
    option("--list", action="store_true", help="show the cases, and measure nothing")
    option("--format", choices=["text", "markdown", "csv", "json"], default="text", help="of standard output")
    option("--config", type=Path, metavar="FILE", help="default: the nearest asv.conf.json")

    commands.add_parser("doctor", help="show what works on this machine, and what to do about the rest")
    init = commands.add_parser("init", help="write asv.conf.json and an example suite")
    init.add_argument("folder", nargs="?", type=Path, default=Path(), help="the repository (default: here)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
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
        hint = " Finished cases are kept; `sparse-compile run --resume` does the rest." * (
            args.command == "run"
        )
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return 130
