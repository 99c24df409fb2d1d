"""A workload's mask, from a real run to the pixels on the page."""

import torch

SUITE = """
class Toy(Suite):
    shapes, variants = ["odd", "large", "flat"], ["a", "b"]

    def build(self, shape, variant, device):
        masks = {"odd": torch.ones(3, 7).tril(1), "large": torch.eye(640, dtype=bool), "flat": torch.ones(5)}
        return Workload(torch.sin, torch.randn(64), mask=masks[shape])
"""
PIXELS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return [canvas.width, [...data].filter((_, i) => i % 4 == 3)];
}"""


def test_each_mask_is_drawn_once_and_a_large_one_is_shrunk(scratch, visit):
    scratch.suite(SUITE)
    scratch.commit()
    done = scratch.cli("run", "--mode", "eager", "-b", "odd|, a,", status=1)
    assert "the workload's mask is [5]" in done.stdout

    drawn = {}
    for figure in visit().go(scratch.path / "html", "sweeps.html").find("#masks figure").all():
        width, alphas = figure.locator("canvas").evaluate(PIXELS)
        drawn[figure.inner_text()] = torch.tensor(alphas).view(-1, width).bool().tolist()
    assert drawn == {
        "shape: odd": torch.ones(3, 7, dtype=bool).tril(1).tolist(),
        "shape: large": torch.eye(64, dtype=bool).tolist(),
    }
