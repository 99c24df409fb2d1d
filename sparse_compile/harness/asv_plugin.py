"""The module that asv.conf.json names under `plugins`.

Stock asv starts a process for each metric of each case, and keeps nothing but numbers. So the plugin takes
over three things, for suites only: describing the machine, discovery, and running. It also brings asv's files
up to date with the records around each command. These are internals of asv, which is why asv is pinned.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import asv.commands.find
import asv.commands.run
from asv import runner, util
from asv.benchmarks import Benchmarks
from asv.commands import Command
from asv.config import Config
from asv.console import log
from asv.environment import Environment, ExistingEnvironment
from asv.machine import Machine
from asv.repo import Repo
from asv.results import Results
from packaging.utils import canonicalize_name

from sparse_compile.harness import asv_axis, asv_files, asv_haste, asv_site
from sparse_compile.harness.asv_bridge import Bridge
from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.isolation import HARNESS
from sparse_compile.harness.pins import INSTALLED, NamedStacks
from sparse_compile.harness.project import Project

_OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_bridge: Bridge  # of the command in progress


def _stacks() -> NamedStacks:
    return NamedStacks(_bridge.project)


def _stack_of(env: Environment) -> str:
    return env.stack if isinstance(env, InstalledStack) else INSTALLED


class InstalledStack(Environment):
    """A stack, and a folder for each commit. asv's `python` is the stack's name in asv.conf.json."""

    tool_name = "sparse-compile"
    matches_python_fallback = False

    def __init__(
        self, conf: Config, python: str, requirements: dict[str, str], variables: dict[Any, str]
    ) -> None:
        self.stack = INSTALLED if python == _OWN_PYTHON else python
        if requirements or variables or (self.stack[0].isdigit() and self.stack not in _stacks().names):
            raise UsageError(
                "asv's matrix can measure another torch than it names; remove `matrix` and `pythons` from "
                "asv.conf.json, and list `stacks` there"
            )
        host = _bridge.session_on(self.stack).host
        if host.machine != _bridge.session.host.machine:
            raise UsageError(
                f"the stack {self.stack} would measure on {host.machine.name}, and the installed one on "
                f"{_bridge.session.host.machine.name}; set SPARSE_COMPILE_DEVICE"
            )
        self._stack = host.stack
        self._commit: str | None = None
        self._requirements = dict(self._stack.packages)
        super().__init__(conf, self._stack.python, self._requirements, variables)

    @classmethod
    def matches(cls, python: str) -> bool:
        return True

    @property
    def name(self) -> str:
        return self._stack.name

    @property
    def installed_commit_hash(self) -> str | None:
        return self._commit

    def create(self) -> None:
        pass

    def install_project(self, conf: Config, repo: Repo, commit_hash: str) -> None:
        _bridge.layout(commit_hash, self.stack)
        self.use(commit_hash)

    def use(self, commit: str) -> None:
        self._commit = commit
        self._set_commit_hash(commit)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        """Runs asv's own scripts, for plain benchmarks and `asv check`, on the same code as a worker sees."""
        layout = json.dumps(_bridge.layout(self._commit, self.stack))
        kwargs["env"] = {**kwargs["env"], **self._global_env_vars}
        python = _bridge.session_on(self.stack).interpreter.python
        return util.check_output([python, "-P", str(HARNESS / "isolation.py"), layout, *args], **kwargs)


def _load_machine(machine_name: str | None = None, **_: object) -> Machine:
    machine = Machine()
    vars(machine).update(asv_files.machine_fields(_bridge.session.host.machine))
    if machine_name not in (None, machine.machine):
        raise UsageError(
            f"a machine is named after its hardware, and this one is {machine.machine}; omit --machine"
        )
    return machine


def _discover(
    conf: Config, repo: Repo, environments: Sequence[Environment], commits: Sequence[str | None], check: bool
) -> list[asv_files.Description]:
    for env in environments:
        if not isinstance(env, InstalledStack) and getattr(env, "_executable", None) != sys.executable:
            raise UsageError(f'suites cannot run in {env.name}; set "environment_type" to "sparse-compile"')
    log.info("Discovering benchmarks")
    with log.indent():
        found = _bridge.discover(commits, _stack_of(environments[0]))
    if check and any("suite" not in description for description in found):
        _stock_discover(conf, repo, environments, commits, check)
    elif check:
        log.info("No problems found.")
    return found


def _run_benchmarks(benchmarks: Benchmarks, env: Environment, results: Results, **options: Any) -> Results:
    commit = None if isinstance(env, ExistingEnvironment) else results.commit_hash
    if commit:
        env.use(commit)
    suites = {name: description for name, description in benchmarks.items() if "suite" in description}
    if suites:
        attributes = options.get("extra_params") or {}
        rounds = len(
            options.get("run_rounds") or range(1 if options.get("quick") else attributes.get("rounds", 1))
        )
        log.info(f"Measuring suites on {env.name}")
        with log.indent():
            _bridge.measure(benchmarks, suites, commit, results, rounds, _stack_of(env))
    if plain := benchmarks.filter_out(suites):
        runner.run_benchmarks(plain, env, results=results, **options)
    return results


def _check_arguments(project: Project, command: str, args: argparse.Namespace) -> None:
    if getattr(args, "set_commit_hash", None):
        raise UsageError(
            "--set-commit-hash would file one tree under another's name; give the commit as the range"
        )
    attributes = set(getattr(args, "attribute", None) or {}) - {"rounds"}
    ignored = [f"-a {name}" for name in attributes]
    ignored += [
        f"--{flag.replace('_', '-')}" for flag in ("append_samples", "profile") if getattr(args, flag, None)
    ]
    if ignored:
        log.warning(
            f"Only plain benchmarks heed {', '.join(ignored)}; for more samples of suites, use -a rounds=N"
        )
    if command == "Rm":
        log.warning(
            f"Results of suites come back from their records, unless you remove those from {project.records}"
        )
    if command == "Compare" and args.machine is None:
        # The committed reference records should not make the user name their own machine.
        own = {path.parent.name for path in project.records.rglob("*.jsonl")}
        args.machine = own.pop() if len(own) == 1 else None


def _choose_stacks(conf: Config, args: argparse.Namespace) -> None:
    """`-E sparse-compile:NAME` picks one, and `-E sparse-compile:all` all that asv.conf.json lists."""
    prefix, stacks = f"{InstalledStack.tool_name}:", _stacks()
    chosen = getattr(args, "env_spec", None) or []
    if f"{prefix}all" in chosen:
        args.env_spec = [prefix + name for name in stacks.names if name != INSTALLED] or [prefix + INSTALLED]
    if conf.environment_type == InstalledStack.tool_name and conf.pythons == [_OWN_PYTHON]:
        # asv sets up the default environments even when others are named.
        conf.pythons = [] if chosen and all(":" in spec for spec in chosen) else stacks.defaults


def _around(name: str, stock: Callable[..., Any], conf: Config, args: argparse.Namespace) -> Any:
    global _bridge
    project = Project(conf, Path.cwd())
    _bridge = Bridge(project, saves=not any(getattr(args, flag, False) for flag in ("dry_run", "skip_save")))
    warn = functools.cache(log.warning)  # each once
    try:
        _check_arguments(project, name, args)
        _choose_stacks(conf, args)
        if not (package := os.environ.get("SPARSE_COMPILE_AXIS")):
            asv_files.sync(project, warn)
        elif name in ("Compare", "Publish", "Preview", "Show"):
            asv_axis.point_at(canonicalize_name(package), project, conf, log.warning)
            if name == "Publish":
                log.info(f"Publishing to {os.path.relpath(conf.html_dir)}")
        else:
            raise UsageError("SPARSE_COMPILE_AXIS is for compare, publish, preview and show; unset it")
        if name == "Publish" and not package:
            return asv_site.publish(project, args, lambda: stock(conf, args), warn)
        return stock(conf, args)
    except UsageError as error:
        raise util.UserError(str(error)) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted. The finished cases are kept.") from None
    finally:
        _bridge.close()
        if name in ("Run", "Continuous", "Find"):
            with contextlib.suppress(UsageError):  # it has been raised above already
                asv_files.sync(project, lambda warning: None)


_stock_discover = Benchmarks._disc_benchmarks


@functools.cache
def setup() -> None:
    """asv calls this once it has read the configuration, just before the command."""
    asv_haste.hasten_publishing()
    Machine.load = staticmethod(_load_machine)
    Benchmarks._disc_benchmarks = staticmethod(_discover)
    asv.commands.run.run_benchmarks = asv.commands.find.run_benchmarks = _run_benchmarks
    for command in util.iter_subclasses(Command):
        command.run_from_conf_args = functools.partial(_around, command.__name__, command.run_from_conf_args)
