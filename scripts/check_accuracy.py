"""Trains a small network on scikit-learn's digits in each way, and prints its accuracy on held-out images.

    pip install scikit-learn
    python scripts/check_accuracy.py [cpu|cuda]

The data is the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI).
The exit status is 1 if 2:4 weights or int8 end more than a point under dense, in the mean of three seeds.
"""

import functools
import statistics
import sys
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from sparse_compile import NotAcceleratedWarning, decay_pruned_, sparsify_, train_in_int8_

SEEDS, EPOCHS, BATCH = range(3), 40, 64
WAYS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "dense": lambda model: model,
    "2:4 weights": functools.partial(sparsify_, training=True),
    "2:4 weights with decay": functools.partial(sparsify_, training=True),
    "int8": train_in_int8_,
    "2:4 inputs": functools.partial(sparsify_, training=True, operand="input"),
}


def accuracy(way: str, seed: int, device: str) -> float:
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, digits, stratify=digits, random_state=seed)
    x, unseen_x, y, unseen_y = (torch.tensor(part, device=device) for part in parts)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(WAYS[way](model.to(device)).parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    autocast = functools.partial(torch.autocast, device, torch.bfloat16, enabled=device == "cuda")
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            with autocast():
                loss = F.cross_entropy(model(x[batch]), y[batch])
            optimizer.zero_grad()
            loss.backward()
            if way.endswith("decay"):
                decay_pruned_(model, 2e-4)
            optimizer.step()
        schedule.step()
    if way.startswith("2:4 weights"):
        sparsify_(model)  # what would be served
    with torch.no_grad(), autocast():
        return 100 * (model(unseen_x).argmax(1) == unseen_y).float().mean().item()


def main(device: str = "cpu") -> int:
    warnings.simplefilter("ignore", NotAcceleratedWarning)
    means = {}
    for way in WAYS:
        figures = [accuracy(way, seed, device) for seed in SEEDS]
        means[way] = statistics.fmean(figures)
        print(
            f"{way:<24} {means[way]:.2f}%  ({', '.join(f'{figure:.1f}' for figure in figures)})", flush=True
        )
    return int(min(means["2:4 weights"], means["int8"]) < means["dense"] - 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
