import shutil
import subprocess
from pathlib import Path

import pytest

from sparse_compile.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def workflows(scratch):
    config = (scratch.path / "asv.conf.json").read_text()
    assert main(["init", "--workflows", str(scratch.path)]) == 0
    assert (scratch.path / "asv.conf.json").read_text() == config
    return sorted(scratch.path.glob(".github/workflows/*"))


def test_init_writes_the_workflows_that_this_project_uses(workflows, scratch):
    assert [path.read_text() for path in workflows] == [
        path.read_text() for path in sorted(ROOT.glob(".github/workflows/performance-*"))
    ]
    assert "\nsparse-compile\n" not in (scratch.path / "benchmarks/requirements.txt").read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_them(workflows):
    assert len(workflows) == 2
    subprocess.run(["actionlint", *workflows], check=True)


def test_a_forks_code_gets_no_token(workflows):
    text = workflows[1].read_text()
    assert "\non: pull_request\n" in text
    assert "persist-credentials: false" in text
    assert not any(word in text for word in (": write", "secrets.", "github.token"))
