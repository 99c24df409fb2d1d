"""The pass that stores a residual stream token by token."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from sparse_compile import sparsify_
from sparse_compile.inductor.streams import straighten_streams

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


class Encoder(nn.Module):
    """Gives two stages of its stream, in ways that rely on their layout."""

    def __init__(self, writes=False):
        super().__init__()
        self.patches, self.places, self.writes = nn.Conv2d(3, 16, 2, 2), nn.Parameter(torch.randn(16)), writes
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)) for _ in range(3))

    def forward(self, images):
        stages = [self.patches(images).permute(0, 2, 3, 1) + self.places]
        for block in self.blocks:
            stages.append(stages[-1] + block(stages[-1]))
            if self.writes:
                stages[-1][0].mul_(2)
        return stages[1], stages[2].permute(0, 3, 1, 2).view(-1), stages[3]


def rewritten(model):
    """Compiled by this pass alone, and whether each norm that ran was given a contiguous input."""
    torch.compiler.reset()
    seen = []

    class Watcher(torch.fx.Interpreter):
        def call_function(self, target, arguments, options):
            if target is nn.functional.layer_norm:
                seen.append(arguments[0].is_contiguous())
            return super().call_function(target, arguments, options)

    def backend(module, _):
        straighten_streams(module)
        return Watcher(module).run

    return torch.compile(model, backend=backend, fullgraph=True), seen


def results(model, run, x):
    outputs = run(x)
    if not torch.is_grad_enabled():
        return outputs
    return *outputs, *torch.autograd.grad(sum(y.sin().sum() for y in outputs), list(model.parameters()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_in_training_the_norms_get_whole_tokens_and_all_else_is_as_it_was(mode):
    model = Encoder()
    compiled, seen = rewritten(model)
    for shape in (2, 3, 8, 6), (3, 3, 4, 10), (1, 3, 2, 6):  # from the second on, sizes are dynamic
        with mode():
            x = torch.randn(shape)
            actual, expected = results(model, compiled, x), results(model, model, x)
        torch.testing.assert_close(actual, expected)
        assert [y.squeeze().stride() for y in actual[:3]] == [y.squeeze().stride() for y in expected[:3]]
    assert seen == [mode is torch.enable_grad] * 9


def test_a_stream_that_is_written_to_is_left_alone():
    model, x = Encoder(writes=True), torch.randn(2, 3, 8, 6)
    compiled, seen = rewritten(model)
    torch.testing.assert_close(results(model, compiled, x), results(model, model, x))
    assert seen == [False] * 3


def test_under_the_back_end_a_product_then_adds_the_residual():
    torch.compiler.reset()
    model, x = Encoder().bfloat16(), torch.randn(2, 3, 8, 6).bfloat16()
    sparsify_(model, training=True, backend="reference")
    y, (code,) = run_and_get_code(torch.compile(model, backend="sparse_compile"), x)
    torch.testing.assert_close(y, model(x), atol=0.1, rtol=0.02)
    assert code.count("= torch.ops.sparse_compile.fused24.") == 2  # the last sum is no norm's
