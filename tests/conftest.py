import pytest
import torch

GPU = pytest.mark.gpu


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Target:
    """A device, a dtype and a back end, with the error against fp32 that they may have."""

    def __init__(self, device, dtype, backend):
        self.device, self.dtype, self.backend = torch.device(device), dtype, backend
        self.tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}[dtype]

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def assert_close(self, actual, expected, slack=1):
        assert actual.shape == expected.shape
        assert actual.dtype == self.dtype
        assert (actual.float() - expected.float()).norm() <= slack * self.tolerance * expected.float().norm()


@pytest.fixture(
    params=[
        pytest.param(("cpu", torch.float32, "reference"), id="cpu-fp32"),
        pytest.param(("cpu", torch.bfloat16, "reference"), id="cpu-bf16"),
        pytest.param(("cuda", torch.float16, "sm90"), id="sm90-fp16", marks=GPU),
        pytest.param(("cuda", torch.bfloat16, "sm90"), id="sm90-bf16", marks=GPU),
        pytest.param(("cuda", torch.float16, "cusparselt"), id="cusparselt-fp16", marks=GPU),
        pytest.param(("cuda", torch.float32, "reference"), id="cuda-fp32", marks=GPU),
    ]
)
def target(request):
    from sparse_compile.ops.backends import BACKENDS

    target = Target(*request.param)
    if obstacle := BACKENDS[target.backend].obstacle(target.device, target.dtype):
        pytest.skip(obstacle)
    return target
