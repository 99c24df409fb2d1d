"""Turns sides into what can be measured: a session on the stack, and the code's layout."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass

from asv.util import ProcessError

from sparse_compile.harness import checkouts, stacks
from sparse_compile.harness.errors import BuildError, UsageError
from sparse_compile.harness.git import date_of
from sparse_compile.harness.isolation import Layout
from sparse_compile.harness.pins import Layers
from sparse_compile.harness.project import Project
from sparse_compile.harness.records import Source
from sparse_compile.harness.session import Session
from sparse_compile.harness.sides import Side


@dataclass(frozen=True)
class Corner:
    side: Side
    session: Session
    layout: Layout
    source: Source


class Arena:
    """Sides on one stack share a session."""

    def __init__(self, project: Project, device: str | None, say: Callable[[str], None]) -> None:
        self.project, self.device, self._say = project, device, say
        self._sessions: dict[Layers, Session] = {}

    def close(self, *spared: Corner) -> None:
        for layers, session in list(self._sessions.items()):
            if not any(corner.session is session for corner in spared):
                self._sessions.pop(layers).close()

    def session(self, layers: Layers) -> Session:
        if layers not in self._sessions:
            self._sessions[layers] = Session(
                self.device, stacks.build(layers, self.project.stacks, self._say)
            )
        return self._sessions[layers]

    def corner(self, side: Side) -> Corner:
        project, session = self.project, self.session(side.layers)
        if side.commit is None:
            return Corner(side, session, project.layout(), project.working_source())
        try:
            with contextlib.redirect_stdout(sys.stderr):  # asv logs there
                layout = checkouts.layout(project, side.commit, session)
        except ProcessError as error:
            raise BuildError(
                f"commit {side.commit[:8]} does not install (exit status {error.retcode})"
            ) from None
        return Corner(side, session, layout, Source(side.commit, date_of(project.repo, side.commit)))


def check_same_machine(old: Corner, new: Corner) -> None:
    for one, other in (old, new), (new, old):
        if one.session.host.device == "cuda" and other.session.host.device != "cuda":
            raise UsageError(f"on {other.side.label}, {other.session.host.no_gpu}; pass --device cpu")
