"""The attention kernels. Without a GPU this file runs as a script, to interpret them or to compile them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparse_compile.ops.attention import grid_attention, grid_flash

# Batch, height, width, heads and their size: one of each way through the kernels.
SMALL = [(1, 14, 14, 1, 64), (2, 3, 5, 3, 24), (1, 17, 64, 1, 16)]
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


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


def run_script(*arguments, **env):
    folder = os.environ.get("TRITON_FOLDER", "")  # `make` puts one there, beside a CPU build of torch
    if not (importlib.util.find_spec("triton") or Path(folder, "triton").is_dir()):
        pytest.skip("needs Triton")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    done = subprocess.run(
        [sys.executable, __file__, *arguments], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_kernels_match_fp32_in_tritons_interpreter():
    assert run_script("interpret", TRITON_INTERPRET="1").count("checked") == len(SMALL)


def test_the_kernels_compile_for_each_architecture_and_fit_its_shared_memory():
    assert run_script("compile").count("grid_attention_keys") == len(SHARED_BYTES)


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


def compile_for(capability, shape):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from sparse_compile.kernels import grid_attention as kernels

    def only_compile(kernel, *arguments, warmup, **options):
        built = launch(kernel, *arguments, warmup=True, **options)
        assert built.metadata.shared <= SHARED_BYTES[capability], (built.name, capability, shape)
        print(built.name)

    card = {"get_current_device": lambda: capability, "get_current_stream": lambda device: 0}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", capability, 32), **card)
    )
    launch, JITFunction.run = JITFunction.run, only_compile
    kernels.is_hopper = lambda device: capability == 90
    results(flash, operands(*shape))
    JITFunction.run = launch


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "interpret":
        for shape in SMALL:
            check(flash, operands(*shape), 1.5e-3)
            print("checked")
    else:
        sam = [(1, 14, 14, 1, 64), (1, 64, 64, 1, 80), (1, 64, 64, 1, 64), (1, 64, 64, 1, 64)]
        for capability, shape in zip(SHARED_BYTES, sam, strict=True):
            compile_for(capability, shape)
