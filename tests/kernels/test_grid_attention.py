"""The attention kernels of SAM."""

import pytest
import torch

from sparse_compile.ops.attention import grid_attention, grid_flash

# Batch, height, width, heads and their size: one of each way through the kernels.
SMALL = [(1, 14, 14, 1, 64), (2, 3, 5, 3, 24), (1, 17, 64, 1, 16)]


def with_a_bias(qkv, rows, columns, scale):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    on_grid = q.unflatten(2, (len(rows), len(columns)))
    by_row, by_column = (
        torch.einsum("bnhwc,hkc->bnhwk", on_grid, rows),
        torch.einsum("bnhwc,wkc->bnhwk", on_grid, columns),
    )
    bias = (by_row[..., None] + by_column[..., None, :]).flatten(-2).flatten(2, 3)
    return ((q @ k.mT * scale + bias).softmax(-1) @ v).transpose(1, 2)


def operands(batch, height, width, heads, size, device="cpu", dtype=torch.float16):
    tables = (torch.randn(side, side, size) / size**0.5 for side in (height, width))
    return [x.to(device, dtype) for x in (torch.randn(batch, height * width, 3, heads, size), *tables)]


def results(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs, inputs[0].shape[-1] ** -0.5)
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, inputs, noise.to(out))


def check(function, inputs, tolerance):
    actual, expected = results(function, inputs), results(with_a_bias, [x.float() for x in inputs])
    for name, one, other in zip(["out", "qkv", "rows", "columns"], actual, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm(), (name, inputs[0].shape)
    return actual


def flash(*arguments):
    return grid_flash(*arguments)[0]


def interpreted():
    for shape in SMALL:
        check(flash, operands(*shape), 1.5e-3)
        print("checked")


def compiled(capability):
    results(
        flash, operands(*{80: (1, 14, 14, 1, 64), 86: (1, 64, 64, 1, 80)}.get(capability, (1, 64, 64, 1, 64)))
    )


def test_the_kernels_match_fp32_in_tritons_interpreter(without_gpu):
    assert without_gpu(interpreted).count("checked") == len(SMALL)


def test_the_kernels_compile_for_each_architecture_and_fit_its_shared_memory(without_gpu):
    assert without_gpu(compiled).count("grid_attention_keys") == 4


@pytest.mark.parametrize("shape", [*SMALL[:2], (0, 2, 2, 1, 8), (1, 2, 65, 1, 8)])
def test_the_folded_form_matches_too(shape):
    check(grid_attention, operands(*shape, dtype=torch.float32), 1e-5)


def test_operands_that_do_not_fit_are_refused():
    qkv, rows, columns = operands(1, 3, 5, 2, 8)
    with pytest.raises(RuntimeError, match=r"\(1, 15, 3, 2, 8\), \(3, 3, 8\), \(3, 3, 8\) are not"):
        grid_attention(qkv, rows, rows, 1.0)
    with pytest.raises(RuntimeError, match=r"the tables must be torch\.float16"):
        grid_attention(qkv, rows, columns.float(), 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(
            (shape, torch.float16)
            for shape in [*SMALL[1:], (25, 14, 14, 16, 64), (2, 64, 64, 2, 64), (1, 64, 64, 2, 80)]
        ),
        *((shape, torch.bfloat16) for shape in [(3, 14, 14, 2, 80), (2, 37, 23, 2, 64)]),
    ],
    ids=str,
)
def test_the_kernels_match_fp32_and_repeat_exactly(shape, dtype):
    inputs = operands(*shape, "cuda", dtype)
    first = check(flash, inputs, 1.5e-3 if dtype is torch.float16 else 1e-2)
    assert all(map(torch.equal, first, results(flash, inputs)))
    inputs[0][0, 1, 1, 0, 0] = torch.nan  # of a key
    assert results(flash, inputs)[0][0, :, 0].isnan().all()


@pytest.mark.gpu
def test_opcheck():
    torch.library.opcheck(grid_flash, (*(x.requires_grad_() for x in operands(*SMALL[1], "cuda")), 0.3))
