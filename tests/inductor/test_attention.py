"""The pass that takes the bias out of SAM's attention."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from sparse_compile import NotAcceleratedWarning, sparsify_
from sparse_compile.inductor.attention import fuse_relative_attention

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks import _common, _sam_models

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")

PACKAGES = {"transformers": "transformers", "segment-anything-fast": "segment_anything_fast"}


def rewritten(function, **options):
    """Compiled by this pass alone, and the code of its graphs: a CPU takes minutes over Inductor's."""
    torch.compiler.reset()
    code = []

    def backend(module, _):
        fuse_relative_attention(module)
        code.append("".join(part.code for part in module.modules() if isinstance(part, torch.fx.GraphModule)))
        return module

    return torch.compile(function, backend=backend, fullgraph=True, **options), code


def encoder_of(name, vit, device):
    pytest.importorskip(PACKAGES[name])
    model = _sam_models.make_encoder(name, vit, torch.device(device), trains=True)
    for key, parameter in model.named_parameters():
        if "rel_pos" in key or "qkv.weight" in key:  # so that positions matter
            nn.init.normal_(parameter, std=0.15)
    return model


def results(model, run, x):
    model.zero_grad()
    y = run(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).half().to(y))
    return {"output": y.detach(), **{name: p.grad.clone() for name, p in model.named_parameters()}}


def assert_close(actual, expected, tolerance):
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= tolerance * value.norm(), name


@pytest.mark.parametrize("name", PACKAGES)
def test_an_unmodified_encoder_loses_its_bias_and_keeps_its_gradients(name):
    model, x = encoder_of(name, _sam_models.VITS["tiny"], "cpu").float(), torch.randn(2, 3, 128, 128)
    compiled, code = rewritten(model)
    with pytest.warns(NotAcceleratedWarning, match="folded into torch's attention, because the kernels need"):
        actual = results(model, compiled, x)
    assert len(re.findall(r"= torch.ops.sparse_compile.grid_attention", code[0])) == 2
    assert not re.search(r"scaled_dot_product_attention\(|einsum\(|stack\(", code[0])
    assert_close(actual, results(model, model, x), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "sparse"), [("transformers", True), ("segment-anything-fast", False)])
def test_a_compiled_encoder_trains_on_the_kernels(name, sparse):
    torch.compiler.reset()
    model = encoder_of(name, _sam_models.Vit(128, 2, 2, [1]), "cuda")
    x = torch.randn(2, 3, 1024, 1024, device="cuda").half()
    for layer in _common.linears(model).values():
        _common.mask_(layer.weight)
    reference = copy.deepcopy(model).float()
    if sparse:
        sparsify_(model, training=True)
    compiled = torch.compile(model, backend="sparse_compile", fullgraph=True)
    actual, (forward, backward) = run_and_get_code(results, model, compiled, x)
    assert forward.count("= torch.ops.sparse_compile.grid_flash.") == 2
    assert backward.count("= torch.ops.sparse_compile.grid_flash_backward.") == 2
    assert not re.search(r"4096, 4096[\])]", forward + backward)  # the end of a shape, and not strides
    assert_close(actual, results(reference, reference, x.float()), 2e-2)


class Attention(nn.Module):
    """On a grid of 3 x 4, with q, k and v apart, and with a twist or none."""

    def __init__(self, twist=None):
        super().__init__()
        self.rows, self.columns, self.twist = (
            nn.Parameter(torch.randn(3, 3, 8)),
            nn.Parameter(torch.randn(4, 4, 8)),
            twist,
        )

    def forward(self, x):
        q, k, v, twist = x.sin(), x.cos(), x.tanh(), self.twist
        on_grid = (k if twist == "of the keys" else q).view(-1, 3, 4, 8)
        by_row = torch.einsum("nyxd, yjd -> nyxj", on_grid, self.rows)
        by_column = torch.einsum(
            "bhwc,kwc->bhwk" if twist == "transposed" else "bhwc,wkc->bhwk", on_grid, self.columns
        )
        bias = by_column.unsqueeze(-2) + by_row.unsqueeze(-1)
        if twist == "columns first":
            bias = by_column.unsqueeze(-1) + by_row.unsqueeze(-2)
        bias = bias.reshape(-1, 2, 12, 12)
        if twist == "written to":
            bias[..., 0] = -9
        if twist == "doubled in place":
            by_row = bias.mul_(2)
        y = F.scaled_dot_product_attention(
            q, k, v, attn_mask=bias, scale=0.3, dropout_p=1e-9 if twist == "dropout" else 0
        )
        return y.view(-1, 12, 8)


def test_another_spelling_is_found_in_a_checkpoint_with_any_batch_and_under_autocast():
    model = Attention()
    compiled, code = rewritten(lambda x: checkpoint(model, x, use_reentrant=False))
    for batch in 3, 5:
        torch._dynamo.mark_dynamic(x := torch.randn(batch, 2, 12, 8), 0)
        assert_close(results(model, compiled, x), results(model, model, x), 1e-5)
    with torch.autocast("cpu"):
        assert_close(results(model, compiled, x), results(model, model, x), 5e-2)
    assert ["grid_attention" in graph for graph in code] == [True, True]


@pytest.mark.parametrize(
    "twist", ["of the keys", "transposed", "columns first", "written to", "doubled in place", "dropout"]
)
def test_a_bias_that_only_looks_the_same_is_left_alone(twist):
    model, x = Attention(twist), torch.randn(3, 2, 12, 8)
    compiled, code = rewritten(model)
    torch.testing.assert_close(compiled(x), model(x))
    assert "grid_attention" not in code[0]


def test_the_back_end_runs_the_pass():
    torch.compiler.reset()
    model, x = Attention(), torch.randn(3, 2, 12, 8)
    with torch.no_grad():
        y, (code,) = run_and_get_code(torch.compile(model, backend="sparse_compile"), x)
    torch.testing.assert_close(y, model(x))
    assert "12, 12)" not in code
