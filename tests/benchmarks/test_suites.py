import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from sparse_compile.harness import Unsupported
from sparse_compile.ops import pattern

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks import _block_shapes, _common, _cusparselt, _sam_models  # noqa: E402


@pytest.fixture(scope="module")
def bundled(new_scratch):
    repo = new_scratch(git=False)
    shutil.copytree(ROOT / "benchmarks", repo.path / "benchmarks", dirs_exist_ok=True)
    return lambda *arguments: json.loads(repo.cli("run", "--format", "json", *arguments).stdout)["cases"]


@pytest.mark.slow
def test_every_suite_passes_its_check_at_smoke_size(bundled):
    pytest.importorskip("transformers")
    # Each of SAM's variants has a worker import transformers, so two of them stand for the rest.
    cases = bundled("--device", "cpu", "--mode", "eager", "-b", r"^(?!sam)|dense|sparse24-mlp")
    passed = {(case["suite"], case["variant"]) for case in cases if case["state"] == "ok"}
    assert {suite for suite, _ in passed} == {case["suite"] for case in cases}
    assert passed >= {("linear.LinearInference", "sparse24"), ("sam.SamInference", "sparse24-mlp")}
    steps = [case for case in cases if case["loss_before"]]
    assert [step["variant"] for step in steps] == ["dense", "sparse24", "int8"]
    for step in steps:
        assert step["loss_after"] < step["loss_before"] == pytest.approx(32**0.5, rel=1e-3)


def test_torchs_sparse_matrices_run_in_max_autotune_and_say_that_nothing_was_compiled(bundled):
    cases = bundled("--size", "smoke", "--mode", "max-autotune", "-b", "block_sparse.*torch-")
    ran = [case for case in cases if case["state"] != "unsupported"]
    assert len(ran) == (4 if torch.cuda.is_available() else 2)
    for case in ran:
        assert case["state"] == "ok"
        assert "nothing was compiled" in case["notes"]


@pytest.mark.parametrize(("size", "compiled"), [("smoke", 13), ("quick", 3), ("full", 13)])
def test_each_size_has_every_suite(bundled, size, compiled):
    cases = bundled("--list", "--size", size)
    assert len({case["suite"] for case in cases}) == 13
    assert len({case["suite"] for case in cases if case["mode"] == "max-autotune"}) == compiled


def test_each_block_sparse_shape_is_as_sparse_as_its_name_says():
    for shape in _block_shapes.FULL:
        margin = 2 if "random" in shape.mask else 0.5
        assert 100 - 100 * shape.layout().density == pytest.approx(shape.sparsity, abs=margin), shape


def test_masks_are_2_4_in_both_directions_and_half_full():
    matrix = _common.mask_(torch.ones(64, 128))
    assert pattern.violation(matrix) is pattern.violation(matrix.t()) is None
    assert matrix.mean() == 0.5


@pytest.mark.parametrize(
    ("name", "count"), [("vit-b", 89_670_912), ("vit-l", 308_278_272), ("vit-h", 637_026_048)]
)
def test_the_encoders_have_sams_parameter_counts(name, count):
    pytest.importorskip("transformers")
    encoder = _sam_models.make_encoder(
        "transformers", _sam_models.VITS[name], torch.device("meta"), trains=False
    )
    assert sum(parameter.numel() for parameter in encoder.parameters()) == count


def test_cusparselt_is_not_called_tuned_in_a_dtype_whose_algorithms_are_unknown():
    with pytest.raises(Unsupported, match="fp16 and bf16 alone"):
        _cusparselt.TunedCuSparseLt(torch.nn.Linear(16, 16), torch.ones(8, 16))
