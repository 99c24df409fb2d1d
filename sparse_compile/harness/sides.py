"""A side of a comparison: which code, on which stack."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from sparse_compile.harness.errors import UsageError
from sparse_compile.harness.git import find_commit
from sparse_compile.harness.pins import Index, Layer, Layers, NamedStacks, Pin, locate
from sparse_compile.harness.project import Project
from sparse_compile.harness.scrub import without_credentials

WORKING_TREE = "."


@dataclass(frozen=True)
class Side:
    label: str  # as it was typed
    code: str | None = None  # a commit, WORKING_TREE, or None if the text names neither
    base: str | None = None  # a stack's name, or an interpreter
    base_layers: Layers = ()
    pins: tuple[Pin, ...] = ()
    index: Index = Index()

    @property
    def commit(self) -> str | None:
        return None if self.code == WORKING_TREE else self.code

    @property
    def layers(self) -> Layers:
        below = tuple(replace(layer, index=self.index | layer.index) for layer in self.base_layers)
        return (*below, Layer(self.pins, index=self.index)) if self.pins else below

    @property
    def exact(self) -> str:
        """Text that means the same after a branch has moved."""
        words = [self.code and self.code[:12], self.base, *(pin.requirement for pin in self.pins)]
        return without_credentials(" ".join(filter(None, words)))

    def over(self, common: "Side") -> "Side":
        """With what it does not say taken from `common`."""
        if self.base:
            common = replace(common, base=self.base, base_layers=self.base_layers)
        kept = (pin for pin in common.pins if pin.name not in {own.name for own in self.pins})
        return replace(common, label=self.label, code=self.code or common.code, pins=(*kept, *self.pins))


def _words(text: str) -> list[str]:
    """Apart at spaces and commas, but not within `torch >= 2.11, <2.13` or `name @ url`."""
    tight = re.sub(r"\s*([=<>!~]=+|[<>]|@)\s*", r"\1", text.strip())
    return [word for word in re.split(r",\s*(?![=<>!~\s])(?![^\[]*\])|(?<!,)\s+", tight) if word]


def parse(text: str, project: Project, index: Index = Index()) -> Side:
    """`text` has at most one revision and one stack or interpreter, and any pins."""
    stacks, side = NamedStacks(project), Side(without_credentials(text), index=index)

    def is_one_word(candidate: str) -> bool:
        checkout = re.fullmatch(r"[\w.-]+@(.+?)(@[^@/ ]+)?", candidate)
        return Path(checkout[1] if checkout else candidate).exists() or bool(
            find_commit(project.repo, candidate)
        )

    if not text.strip():
        raise UsageError("an empty argument names no revision, stack or pin")
    for word in [text] if is_one_word(text) else _words(text):
        code = word if word == WORKING_TREE else find_commit(project.repo, word)
        is_interpreter = "/" in word and Path(word).is_file() and os.access(word, os.X_OK)
        if code and word in stacks.names:
            raise UsageError(f"{word} is both a stack and a revision; rename the stack, or say {word}^0")
        if code:
            if side.code:
                raise UsageError(f"{side.label!r} names two revisions")
            side = replace(side, code=code)
        elif word in stacks.names or is_interpreter:
            if side.base:
                raise UsageError(f"{side.label!r} names two stacks")
            layers = (Layer(python=locate(word, Path.cwd())[0]),) if is_interpreter else stacks.layers(word)
            side = replace(side, base=word, base_layers=layers)
        elif re.search(r"[=<>]|\w@[^{]", word):
            side = replace(side, pins=(*side.pins, Pin.parse(word, Path.cwd())))
        else:
            raise UsageError(
                f"{word!r} is not a git revision here, a stack ({', '.join(stacks.names)}), "
                "an interpreter's path, or a pin such as torchao==0.15.0"
            )
    return side


def parse_stack(text: str | None, project: Project, index: Index = Index()) -> Side:
    """The argument of --stack."""
    side = Side("", index=index) if text is None else parse(text, project, index)
    if side.code:
        raise UsageError(f"--stack takes a stack, pins or an interpreter, and {side.label!r} has a revision")
    return side
