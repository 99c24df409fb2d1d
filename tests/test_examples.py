"""Runs what the README and the docs show."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sparse_compile.cli import options

ROOT = Path(__file__).parents[1]


def blocks(page):
    """Each fenced block: the last line of the text before it, its language and its code."""
    return re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_tutorial_ends_in_a_regression_with_its_cause(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except OSError as error:
        pytest.skip(f"cannot get the model: {error}")
    identity = {
        f"GIT_{role}_{part}": "test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
    }
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, **identity, "PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    results = []
    for lead, language, code in blocks("docs/tutorial.md"):
        if language == "python":
            (tmp_path / re.findall(r"write `(.+)`:", lead)[0]).write_text(code)
        else:
            results.append(
                subprocess.run(["bash", "-ec", code], cwd=tmp_path, env=env, capture_output=True, text=True)
            )
    _, run, compare = results
    assert [done.returncode for done in results] == [0, 0, 1], run.stderr + compare.stderr
    assert "not accelerated" in run.stdout
    assert (tmp_path / "html/index.html").is_file()
    assert re.search(r"regressed.*aten::addmm", compare.stdout, re.DOTALL | re.IGNORECASE)


@pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")
def test_the_readmes_python_runs():
    (code,) = (code for _, language, code in blocks("README.md") if language == "python")
    model, x = torch.nn.Linear(64, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    exec(code, names := {"model": model})
    with torch.no_grad():
        assert torch.equal(names["model"](x), model(x))
    assert model.weight.backend == "reference"


@pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")
@pytest.mark.parametrize(
    ("page", "outcome"),
    [("training", "model[0].weight.backend == 'reference'"), ("block-sparse", "whole.shape == q.shape")],
)
def test_a_pages_example_runs(page, outcome):
    (code,) = (code for _, language, code in blocks(f"docs/{page}.md") if language == "python")
    exec(code, names := {})
    assert eval(outcome, names)


def test_the_commands_in_the_docs_are_understood():
    pages = ["README.md", *(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
    lines = [
        line
        for page in pages
        for _, language, code in blocks(page)
        if language == "sh"
        for line in code.splitlines()
    ]
    commands = [
        shlex.split(line.partition(" > ")[0], comments=True)[1:]
        for line in lines
        if line.startswith("sparse-compile ")
    ]
    assert len(commands) > 20
    for command in commands:
        options.parser().parse_args(command)
