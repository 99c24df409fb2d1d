"""Two CPU processes. Run as a script, it is one of them."""

import copy
import subprocess
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

from sparse_compile import NotAcceleratedWarning, decay_pruned_, densify_, sparsify_, train_in_int8_


def test_ddp_and_fsdp2_take_the_steps_of_one_process(tmp_path):
    command = [sys.executable, __file__, f"file://{tmp_path}/store"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([*command, rank], **pipes) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert all(output.count("agrees") == 6 for output in outputs), outputs


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model.linear1, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, batches, decays):
    """Accumulates the batches' gradients in each of two steps, and returns the masked weights."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        for x in batches:
            (model(x)[..., :3].square().mean() / len(batches)).backward()
        if decays:
            decay_pruned_(model, 0.1)
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in densify_(model).parameters()]


def main(store, rank):
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    warnings.simplefilter("ignore", NotAcceleratedWarning)
    for recipe in "weight", "input", "int8":
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(12, 2, 36, 0.0, batch_first=True)  # shards cut through tiles
        batches = torch.randn(2, 3, 5, 12)
        if recipe == "int8":
            train_in_int8_(model)
        else:
            sparsify_(model, training=True, operand=recipe, backend="reference")
        expected = train(copy.deepcopy(model), batches, recipe == "weight")
        for spread in nn.parallel.DistributedDataParallel, shard:
            actual = train(spread(copy.deepcopy(model)), batches[rank, None], recipe == "weight")
            torch.testing.assert_close(actual, expected)
            print("agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
