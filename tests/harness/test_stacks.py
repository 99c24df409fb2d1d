"""Real uv, on wheels and checkouts that the tests make. Nothing here needs a network."""

import json
import subprocess
import venv
from pathlib import Path

import pytest

from sparse_compile.harness import sides, stacks
from sparse_compile.harness.errors import BuildError, UsageError
from sparse_compile.harness.interpreter import Interpreter
from sparse_compile.harness.pins import Index, Layer, NamedStacks, Pin
from sparse_compile.harness.project import Project

PACKAGE = '[project]\nname = "dep"\nversion = "1"\n[tool.setuptools]\npy-modules = ["dep"]\n'


@pytest.fixture(scope="module")
def wheels(tmp_path_factory, make_wheel):
    folder = tmp_path_factory.mktemp("wheels with space")
    for version in "1.0", "2.0+cu130", "3.0.dev20260101", "2.5.post1":
        make_wheel(folder, "dep", version, requires=["torch"])
    make_wheel(folder, "strict", "1", requires=["dep==1.0"])
    for number in "1", "2":
        make_wheel(folder, "torch", number, requires=["nvidia-thing", "plain"])
        make_wheel(folder, "vision", number, requires=[f"torch=={number}"])
    make_wheel(folder, "nvidia-thing", "1")
    make_wheel(folder, "plain", "1")
    return folder


@pytest.fixture
def build(tmp_path, wheels):
    def build(*pins, below=(), index=None):
        index = index or Index(find_links=(str(wheels),), no_index=True)
        layer = Layer(tuple(Pin.parse(pin, tmp_path) for pin in pins), index=index)
        return stacks.build((*below, layer), tmp_path / "stacks", build.said.append)

    build.said = []
    return build


def evaluate(interpreter, module, expression="__version__"):
    code = f"import {module}; print({module}.{expression})"
    command = [interpreter.python, "-P", "-c", code]
    return subprocess.check_output(command, env=interpreter.environment, text=True).strip()


def own_packages(interpreter):
    found = Path(interpreter.python).parents[1].glob("lib/*/site-packages/*.dist-info")
    return {path.name.partition("-")[0] for path in found}


def test_a_stack_holds_only_what_it_changes_and_is_built_once(build):
    before = Interpreter().packages
    stack = build("dep==1.0")
    assert own_packages(stack) == {"dep"}
    assert stack.packages["torch"] == before["torch"]
    assert evaluate(stack, "dep") == "1.0"
    assert build("dep==1.0") == stack
    assert len(build.said) == 1
    assert Interpreter().packages == before


@pytest.mark.parametrize("version", ["2.0+cu130", "3.0.dev20260101", "2.5.post1"])
def test_a_version_keeps_all_its_parts(build, version):
    stack = build(f"dep=={version}")
    assert stack.labels == {"dep": evaluate(stack, "dep")} == {"dep": version}


def test_pythonpath_serves_a_stack_but_does_not_hide_its_pins(build, tmp_path, monkeypatch):
    (tmp_path / "dep.py").write_text("__version__ = 'from PYTHONPATH'")
    (tmp_path / "other.py").write_text("__version__ = 'from PYTHONPATH'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stack = build("dep==1.0")
    assert [evaluate(stack, module) for module in ("dep", "other")] == ["1.0", "from PYTHONPATH"]


def test_a_range_follows_another_index_from_day_to_day(build, tmp_path, make_wheel):
    def release(version):
        wheel = make_wheel(tmp_path / "index/dep", "dep", version)
        with (wheel.parent / "index.html").open("a") as page:
            page.write(f'<a href="{wheel.name}">{wheel.name}</a>')

    index = Index(urls=((tmp_path / "index").as_uri(),), prerelease=True)
    release("1.0")
    assert build("dep>=1", index=index) == build("dep>=1", index=index)
    release("1.1.dev1")
    assert build("dep>=1", index=index).labels == {"dep": "1.1.dev1"}


def test_another_torch_brings_its_runtime_and_moves_what_refuses_it(build, wheels, tmp_path):
    venv.create(tmp_path / "bare")
    offline = Index(find_links=(str(wheels),), no_index=True)
    below = (Layer((Pin.parse("vision==1", tmp_path),), str(tmp_path / "bare/bin/python"), offline),)
    stack = build("torch==2", below=below)
    assert own_packages(stack) == {"torch", "vision", "nvidia_thing"}
    assert [evaluate(stack, module) for module in ("torch", "vision", "plain")] == ["2", "2", "1"]


@pytest.mark.parametrize(
    ("pins", "cause"),
    [(["dep==9"], "no version of dep==9"), (["strict==1", "dep==2.5.post1"], "you require dep==1.0")],
)
def test_pins_that_cannot_be_had_say_why_and_leave_nothing(build, tmp_path, pins, cause):
    with pytest.raises(BuildError) as raised:
        build(*pins)
    assert cause in " ".join(str(raised.value).split())
    assert not list((tmp_path / "stacks").iterdir())


def test_an_interpreter_must_run_and_have_torch(tmp_path):
    venv.create(tmp_path)
    for python, message in ("bin/python", "has no torch"), ("pyvenv.cfg", "does not run as Python 3.11"):
        with pytest.raises(BuildError, match=message):
            stacks.build((Layer(python=str(tmp_path / python)),), tmp_path, print)


def test_a_checkout_is_built_at_a_commit_or_as_it_stands_and_never_touched(build, new_scratch):
    checkout = new_scratch()
    first = checkout.commit({"pyproject.toml": PACKAGE, "dep.py": "VALUE = 1"})
    second = checkout.commit({"dep.py": "VALUE = 2"})
    checkout.write({"dep.py": "VALUE = 3"})
    files = sorted(checkout.path.rglob("*"))

    old, edited = build(f"dep@{checkout.path}@main~1"), build(f"dep @ {checkout.path}")
    assert [evaluate(stack, "dep", "VALUE") for stack in (old, edited)] == ["1", "3"]
    assert old.labels == {"dep": f"1+g{first[:8]}"}
    assert edited.labels["dep"].startswith(f"1+g{second[:8]}.edited")
    assert sorted(checkout.path.rglob("*")) == files


@pytest.fixture(scope="module")
def project(new_scratch):
    repo = new_scratch()
    repo.configure(stacks={"old": {"pins": ["torch==2.11.0"]}, "older": {"base": "old", "pins": ["a==1"]}})
    repo.commit()
    repo.git("branch", "with,comma")
    return Project.load(repo.path / "asv.conf.json")


@pytest.mark.parametrize(
    ("text", "has_commit", "layers"),
    [
        ("main", True, []),
        ("with,comma", True, []),
        ("main@{0}", True, []),
        (".", False, []),
        ("installed", False, []),
        ("older", False, [["torch==2.11.0"], ["a==1"]]),
        ("a==1,b==2", False, [["a==1", "b==2"]]),
        (" a == 1, b>=2, <3 ", False, [["a==1", "b<3,>=2"]]),
        ("main@{0} old a[x,y]==1+cpu", True, [["torch==2.11.0"], ["a[x,y]==1+cpu"]]),
        ("a @ git+https://example.com/a@v1", False, [["a @ git+https://example.com/a@v1"]]),
    ],
)
def test_a_side_is_a_revision_a_stack_pins_or_several(project, text, has_commit, layers):
    side = sides.parse(text, project)
    assert (side.commit is not None) == has_commit
    assert [[pin.requirement for pin in layer.pins] for layer in side.layers] == layers
    again = sides.parse(side.exact, project)
    assert (again.commit, again.layers) == (side.commit, side.layers)


def test_a_token_in_a_url_is_never_shown(project):
    side = sides.parse("a@git+https://ann:secret@example.com/a", project)
    assert "secret" not in side.label + side.exact + stacks.describe(side.layers[0])
    assert "secret" in side.pins[0].requirement


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["a"], "must map names to stacks"),
        ({"a": {"pin": []}}, "unknown field `pin`"),
        ({"a": {"pins": "b==1"}}, "Expected `array`"),
        ({"a": {"pins": ["--index-url=x"]}}, "is not a pin"),
        ({"a": {"base": "a"}}, "its own base"),
        ({"a": {"base": "b"}}, "no stack called 'b'"),
        ({"a b": {}}, "cannot be called"),
    ],
)
def test_a_bad_stack_in_the_configuration_is_named(scratch, settings, message):
    scratch.configure(stacks=settings)
    with pytest.raises(UsageError, match=message):
        NamedStacks(Project.load(scratch.path / "asv.conf.json")).layers("a")


def test_the_shipped_matrix_is_used_only_on_request():
    shipped = NamedStacks(Project.load(Path(__file__).parents[2] / "asv.conf.json"))
    assert shipped.defaults == ["installed"]
    assert shipped.names[1:] == [f"torch-2.{minor}" for minor in range(11, 17)]


@pytest.mark.slow
def test_stock_asv_runs_over_the_stacks_and_compares_and_publishes_along_versions(
    scratch, make_wheel, tmp_path
):
    for version, size in ("0.9", 2**16), ("0.10", 2**18):
        make_wheel(tmp_path, "dep", version, f"SIZE = {size}")
    offline = {"find_links": str(tmp_path), "no_index": True}
    scratch.configure(
        stacks={
            "new": {"pins": ["dep==0.10"], **offline},
            "old": {"pins": ["dep==0.9"], **offline},
            "absent": {"pins": ["dep==7"], "on_request": True, **offline},
        }
    )
    scratch.suite("""
        import dep

        class Toy(Suite):
            shapes, variants = [1], ["a"]

            def build(self, shape, variant, device):
                return Workload(torch.sin, torch.rand(dep.SIZE))
        """)
    scratch.commit()
    scratch.asv("run", "-b", "eager")
    peaks = {r.stack.packages["dep"]: r.inspection.peak_memory for r in scratch.records()}
    assert peaks == {"0.9": 2**19, "0.10": 2**21}
    assert "dep==7" in scratch.asv("run", "-E", "sparse-compile:absent", status=1)

    table = scratch.asv("compare", "0.9", "0.10", SPARSE_COMPILE_AXIS="dep")
    assert "4 | toy.Toy.peak_memory" in " ".join(table.replace(".00 ", " ").split())
    scratch.asv("publish", SPARSE_COMPILE_AXIS="dep")
    (index,) = scratch.path.glob(".asv/**/axes/dep/html/index.json")
    tags = json.loads(index.read_text())["tags"]
    assert tags["0.9"] < tags["0.10"]
    assert "two versions of torch" in scratch.asv("publish", status=1, SPARSE_COMPILE_AXIS="torch")
