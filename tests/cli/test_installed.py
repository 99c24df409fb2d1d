"""The wheel, installed outside the checkout and used from an empty folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = "sparse_compile", "benchmarks"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    tree, site = tmp_path_factory.mktemp("tree"), tmp_path_factory.mktemp("site")
    for name in SOURCES:
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tree)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tree / "dist", tree], check=True
    )
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tree.glob("dist/*.whl")], check=True)
    return site


@pytest.fixture
def command(site, tmp_path):
    def run(*arguments):
        env = {**os.environ, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [site / "bin/sparse-compile", *arguments, "--device=cpu"],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_wheel_has_every_file(site):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    suites = {"benchmarks" / path for path in files(ROOT / "benchmarks") if path.name != "requirements.txt"}
    assert files(site / "sparse_compile") == files(ROOT / "sparse_compile") | suites


def test_a_users_shapes_are_measured_and_shown_on_a_site(command, tmp_path):
    (tmp_path / "mine.csv").write_text("N;K;M\n33;70;5\n")
    done = command(
        "run",
        "--shapes",
        "mine.csv",
        "--dtype",
        "Float16",
        "--mode",
        "eager",
        "-b",
        "dense|24,",
        "--format",
        "json",
    )
    measured = [
        (c["suite"], c["M"], c["K"], c["N"], c["dtype"], c["state"]) for c in json.loads(done.stdout)["cases"]
    ]
    assert measured == [("shapes.UserShapes", 5, 70, 33, "fp16", "ok")] * 2
    assert "Site: html/index.html" in done.stderr
    assert "shapes.UserShapes(5x70x33" in (tmp_path / "html/sparse-compile/data/catalog.js").read_text()


def test_what_a_contributor_shares_reaches_the_maintainers_site(command, tmp_path, scratch, make_record):
    title, _, header, _, row, *_ = command("share", "-o", "mine.zip").stdout.splitlines()
    assert "torch 2." in title
    assert "sparse-compile 0.1.0, build " in title
    assert header.startswith("| M | K | N | dtype | dense | sparse24 |")
    assert row.startswith("| 64 | 128 | 256 | bf16 |")

    scratch.commit()
    scratch.store([make_record()])
    assert "Added 4 records" in scratch.cli("merge", str(tmp_path / "mine.zip"), "--into", "results").stdout
    (theirs,) = (scratch.path / "results").iterdir()
    catalog = (scratch.path / "html/sparse-compile/data/catalog.js").read_text()
    assert (theirs / "device.ceilings").is_file()
    assert all(f'"name":"{machine}"' in catalog for machine in (theirs.name, "box"))
