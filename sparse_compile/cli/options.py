"""The command line's grammar. An option means the same on every command that has it."""

import argparse
import re
from pathlib import Path

from sparse_compile.harness.cases import Mode, Size
from sparse_compile.harness.forecast import Shard
from sparse_compile.harness.workload import dtype_name

Parser = argparse.ArgumentParser

_SIDE = (
    "A side is a git revision, `.` for the working tree, a stack of asv.conf.json, an interpreter's path, "
    "pins such as torchao==0.15.0, or several of those in one argument."
)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, with I from 1 to N")
    return Shard(int(match[1]), int(match[2]))


def _parse_dtype(text: str) -> str:
    if name := dtype_name(text):
        return name
    raise argparse.ArgumentTypeError(f"{text!r} is not a dtype; use fp16, bf16 or fp32")


def _parse_sbatch(text: str) -> tuple[str, str | bool]:
    if not (match := re.fullmatch(r"-*([a-z][a-z-]*)(?:=(.+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return match[1], match[2] or True


def _shard(parser: Parser) -> None:
    parser.add_argument("--shard", type=_parse_shard, metavar="I/N", help="only the Ith of N equal parts")


def _dtype(parser: Parser, meaning: str) -> None:
    parser.add_argument("--dtype", type=_parse_dtype, action="append", default=[], help=meaning)


def _device(parser: Parser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is a GPU")


def _config(parser: Parser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: the nearest asv.conf.json")


def _cases(parser: Parser, required: bool = False) -> None:
    option = parser.add_argument
    repeated = "only matching cases; repeatable"
    option("-b", "--bench", action="append", default=[], required=required, metavar="REGEX", help=repeated)
    option("--mode", action="append", default=[], choices=[mode.value for mode in Mode], help="repeatable")
    _config(parser)


def _measuring(parser: Parser) -> None:
    sizes = [size.value for size in Size]
    parser.add_argument("--size", choices=sizes, help="default: smoke on a CPU, quick on a GPU")
    _device(parser)
    _stacks(parser)


def _stacks(parser: Parser) -> None:
    option = parser.add_argument_group("stacks").add_argument
    option("--stack", help="a stack's name, pins or an interpreter (default: the installed stack)")
    option("--index", action="append", default=[], metavar="URL", help="search this index first; repeatable")
    option("--find-links", action="append", default=[], metavar="DIR", help="a folder of wheels; repeatable")
    option("--no-index", action="store_true", help="use only --find-links")
    option("--pre", action="store_true", help="allow pre-releases and nightlies")


def _rounds(parser: Parser, meaning: str) -> None:
    option = parser.add_argument
    option("--rounds", type=_positive, metavar="N", help=meaning)
    option("--reuse-caches", action="store_true", help="keep compiler caches: quicker, but no compile time")


def _format(parser: Parser, default: str = "text") -> None:
    forms = list(dict.fromkeys([default, "markdown", "csv", "json"]))
    parser.add_argument("--format", choices=forms, default=default, help="of standard output")


def _threshold(parser: Parser) -> None:
    names = "time, gpu_time, peak_memory or compile_time; repeatable"
    parser.add_argument("--threshold", action="append", default=[], metavar="NAME=N%", help=names)


def _judging(parser: Parser) -> None:
    _measuring(parser)
    _rounds(parser, "the rounds that every case gets (default: 2)")
    parser.add_argument(
        "--max-rounds", type=_positive, metavar="N", help="that an undecided case gets (default: 12)"
    )
    _threshold(parser)
    _format(parser)


def _run(parser: Parser) -> None:
    parser.epilog = "Exit status: 0 all is well; 1 a case failed; 2 bad usage, or nothing was measured."
    _cases(parser)
    _measuring(parser)
    _rounds(parser, "measure each case in N fresh processes (default: 1)")
    parser.add_argument("--resume", action="store_true", help="do the rest of the last interrupted run")
    parser.add_argument("--list", action="store_true", help="show the cases, and measure nothing")
    parser.add_argument("--shapes", type=Path, metavar="FILE", help="the linear variants on a CSV of m, k, n")
    _dtype(parser, "only cases with this dtype parameter; repeatable (default with --shapes: bf16)")
    _format(parser)
    _shard(parser)
    group = parser.add_argument_group("several GPUs")
    where = group.add_mutually_exclusive_group().add_argument
    where("--gpus", metavar="all|I,J", help="a shard on each of this host's GPUs")
    where("--slurm", type=_positive, metavar="JOBS", help="a shard in each of so many Slurm jobs")
    meaning = "an option of sbatch, such as partition=gpu; repeatable"
    group.add_argument(
        "--sbatch", type=_parse_sbatch, action="append", default=[], metavar="NAME=VALUE", help=meaning
    )
    # How those two start each shard.
    group.add_argument("--part", help=argparse.SUPPRESS)
    group.add_argument("--part-of", type=_parse_shard, help=argparse.SUPPRESS)


def _share(parser: Parser) -> None:
    option = parser.add_argument
    option(
        "-b", "--bench", action="append", default=[], metavar="REGEX", help="only matching cases; repeatable"
    )
    _dtype(parser, "repeatable (default: bf16)")
    _device(parser)
    option("--resume", action="store_true", help="do the rest of the last interrupted run")
    option("-o", "--output", type=Path, metavar="FILE", help="the archive (default: a new .zip here)")
    _stacks(parser)
    parser.set_defaults(part=None, rounds=1, reuse_caches=False)


def _merge(parser: Parser) -> None:
    option = parser.add_argument
    option(
        "sources", nargs="+", type=Path, metavar="SOURCE", help="a folder of records, or an archive of them"
    )
    option(
        "--into", type=Path, metavar="DIR", help="such as results, to commit them (default: your own records)"
    )
    _config(parser)


def _compare(parser: Parser) -> None:
    parser.epilog = f"{_SIDE} Exit status: 0 nothing got worse; 1 something did; 2 nothing was compared."
    option = parser.add_argument
    option("old", metavar="OLD")
    option("new", metavar="NEW")
    _cases(parser)
    _judging(parser)
    _shard(parser)
    option("--accept", action="append", default=[], metavar="'CASE: REASON'", help="accept a regression")
    option("--stored", action="store_true", help="judge existing records, and measure nothing")
    option(
        "--machine", action="append", default=[], metavar="NAME", help="with --stored; twice to compare two"
    )


def _bisect(parser: Parser) -> None:
    parser.epilog = "Exit status: 0 the regression was traced; 2 bad usage, or BAD is no worse than GOOD."
    option = parser.add_argument
    option("good", metavar="GOOD", help="a revision, or a pin such as torchao==0.13.0")
    option("bad", metavar="BAD")
    _cases(parser, required=True)
    _judging(parser)
    option(
        "--repo", type=Path, metavar="DIR", help="GOOD and BAD are revisions of this dependency's checkout"
    )
    option("--package", metavar="NAME", help="what --repo builds (default: the name that it declares)")


def _profile(parser: Parser) -> None:
    parser.epilog = _SIDE
    parser.add_argument("side", nargs="?", default=".", metavar="SIDE", help="default: the working tree")
    _cases(parser, required=True)
    _measuring(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="default: a new folder in .asv/profiles"
    )


def _history(parser: Parser) -> None:
    parser.add_argument("--along", metavar="PACKAGE", help="along its versions (default: along commits)")
    _cases(parser)
    _threshold(parser)
    _format(parser)


def _site(parser: Parser) -> None:
    parser.add_argument("range", nargs="?", metavar="RANGE", help="only these commits, as in main~50..main")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: asv.conf.json's html_dir")
    parser.set_defaults(threshold=[])  # the site has the project's thresholds
    _config(parser)


def _calibrate(parser: Parser) -> None:
    option = parser.add_argument
    _device(parser)
    option("--identical", type=_positive, metavar="N", help="unchanged cases (default: 200; 60 on a GPU)")
    option(
        "--planted",
        type=_positive,
        default=20,
        metavar="N",
        help="slower and larger cases (default: 20)",
    )
    option("--keep", type=Path, metavar="DIR", help="leave the project and its records there")
    _format(parser, default="markdown")


def _init(parser: Parser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="the repository (default: here)")
    parser.add_argument(
        "--workflows", action="store_true", help="also GitHub workflows: PR review and nightly"
    )


def parser() -> Parser:
    top = Parser(prog="sparse-compile", description="Checked timings of PyTorch workloads.")
    add = top.add_subparsers(dest="command", required=True).add_parser
    _run(add("run", help="measure the working tree"))
    _share(add("share", help="measure the linear sweeps, for a table to paste and an archive to send"))
    _merge(add("merge", help="add records from other machines or shards"))
    _compare(add("compare", help="judge one commit or stack against another, and say why"))
    _bisect(add("bisect", help="find the commit or version that made a case worse"))
    _profile(add("profile", help="write one case's trace and generated code"))
    _history(add("history", help="list the change points in the stored records"))
    _site(add("site", help="write the site's pages, without asv's own"))
    _calibrate(add("calibrate", help="count how often compare errs on this machine"))
    add("doctor", help="show what works on this machine, and what to do about the rest")
    _init(add("init", help="write asv.conf.json and an example suite"))
    return top
