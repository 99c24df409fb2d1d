"""Real checkpoints from the Hugging Face hub, cut to their first block."""

import copy
import os
from pathlib import Path

import pytest
import torch

from sparse_compile import densify_, explain, sparsify_

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")

MODELS = {
    "vit": ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
}


@pytest.fixture(scope="module", params=MODELS)
def pretrained(request):
    name, loader = MODELS[request.param]
    folder = os.environ.get("PRETRAINED_MODELS")  # with a subfolder for each name, where there is no network
    try:
        model = loader.from_pretrained(Path(folder, name) if folder else name, num_hidden_layers=1)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    return model.eval(), torch.randn(1, 3, 224, 224) if request.param == "vit" else torch.randint(
        1000, (2, 12)
    )


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 2e-2), ("int8", 1e-1)])
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.float16, marks=pytest.mark.gpu)]
)
def test_matches_its_masked_self_with_every_chosen_weight_sparse(
    pretrained, sparse_products, device, dtype, quantize, tolerance
):
    model, x = pretrained
    sparse = sparsify_(copy.deepcopy(model).to(device, dtype), prune=True, quantize=quantize)
    masked, x = densify_(copy.deepcopy(sparse)).float(), x.to(device)
    narrow = x.to(dtype) if x.is_floating_point() else x
    with torch.no_grad():
        y, products = sparse_products(lambda: sparse(narrow).logits)
        expected = masked(x).logits
    assert products == 7  # the Llama's head is tied to its embedding
    assert (y - expected).norm() <= tolerance * expected.norm()

    if device == "cuda":
        torch.compiler.reset()
        with torch.no_grad():
            y = torch.compile(sparse, backend="sparse_compile")(narrow).logits
        assert (y - expected).norm() <= tolerance * expected.norm()
        fused = {
            part for layer in explain(sparse, narrow) for product in layer.products for part in product.fused
        }
        assert fused >= {"gelu" if x.is_floating_point() else "silu", "residual"}
