import subprocess
import sys

import pytest
import torch

from sparse_compile.harness import torch_internals


def test_a_worker_and_its_compile_pool_agree_on_tritons_cache_key():
    pytest.importorskip("triton")

    def key(setup):
        code = f"""if True:
            import torch._inductor.compile_fx
            {setup}
            from triton.backends.compiler import GPUTarget
            from triton.compiler import make_backend
            print(make_backend(GPUTarget("cuda", 90, 32)).hash())
        """
        return subprocess.check_output([sys.executable, "-c", code], text=True)

    worker = "from sparse_compile.harness import trial; trial.warm_up_process(torch.device('cpu'), False)"
    assert key(worker) == key("import torch._inductor.compile_worker.__main__")


def test_a_case_cannot_retune_the_compiler_for_the_next():
    with torch_internals.settings_restored():
        torch._inductor.config.coordinate_descent_tuning = True
        torch.set_float32_matmul_precision("high")
    assert not torch._inductor.config.coordinate_descent_tuning
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.gpu
def test_the_reason_for_a_skipped_cuda_graph_is_heard():
    log = torch_internals.CompilerLog()
    with log.listening():
        torch.compile(lambda x: x.add_(1), mode="reduce-overhead")(torch.ones(8, device="cuda"))
    torch_internals.reset_compiler()
    (reason,) = log.skips
    assert "mutated inputs" in reason
