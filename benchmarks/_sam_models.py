"""Two implementations of Segment Anything's image encoder, behind one interface, with random weights."""

import os
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from sparse_compile.harness import require


class Vit(NamedTuple):
    width: int
    depth: int
    heads: int
    global_blocks: list[int]  # the others attend within windows
    image: int = 1024
    window: int = 14


VITS = {
    "tiny": Vit(64, 2, 2, [1], image=128, window=3),
    "vit-b": Vit(768, 12, 12, [2, 5, 8, 11]),
    "vit-l": Vit(1024, 24, 16, [5, 11, 17, 23]),
    "vit-h": Vit(1280, 32, 16, [7, 15, 23, 31]),
}


class Transformers(nn.Module):
    def __init__(self, vit: Vit, trains: bool) -> None:
        super().__init__()
        transformers = require("transformers", "pip install transformers")
        config = transformers.SamVisionConfig(
            hidden_size=vit.width,
            mlp_dim=4 * vit.width,
            num_hidden_layers=vit.depth,
            num_attention_heads=vit.heads,
            global_attn_indexes=vit.global_blocks,
            image_size=vit.image,
            window_size=vit.window,
        )
        self.net = transformers.SamVisionModel(config)

    def blocks(self) -> list[nn.Module]:
        return list(self.net.vision_encoder.layers)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() or not (images.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self.net(images).last_hidden_state
        with (
            images.device
        ):  # it makes its position indices on the default device, and a capture cannot copy them
            return self.net(images).last_hidden_state


class SegmentAnythingFast(nn.Module):
    def __init__(self, vit: Vit, trains: bool) -> None:
        super().__init__()
        install = "pip install git+https://github.com/meta-pytorch/segment-anything-fast"
        modeling = require("segment_anything_fast.modeling", install)
        # Its attention kernel has no backward. It reads the variable only once, and a worker runs many cases.
        wanted = os.environ.get("SEGMENT_ANYTHING_FAST_USE_FLASH_4") != "0"
        require("segment_anything_fast.flash_4").USE_CUSTOM_KERNEL = wanted and not trains
        # The arguments that its sam_model_registry uses, which has no small size.
        self.net = modeling.ImageEncoderViT(
            img_size=vit.image,
            embed_dim=vit.width,
            depth=vit.depth,
            num_heads=vit.heads,
            global_attn_indexes=vit.global_blocks,
            window_size=vit.window,
            use_rel_pos=True,
            norm_layer=partial(nn.LayerNorm, eps=1e-6),
        )

    def blocks(self) -> list[nn.Module]:
        return list(self.net.blocks)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)


Encoder = Transformers | SegmentAnythingFast
ENCODERS: dict[str, type[Encoder]] = {
    "transformers": Transformers,
    "segment-anything-fast": SegmentAnythingFast,
}


def make_encoder(name: str, vit: Vit, device: torch.device, trains: bool) -> Encoder:
    with device:
        model = ENCODERS[name](vit, trains)
    # As built, position tables are zero, and transformers' weights are 1e-10: a check would compare zeros.
    torch.manual_seed(0)
    for parameter_name, parameter in model.named_parameters():
        if parameter.ndim > 1 or parameter_name.endswith("bias"):
            nn.init.normal_(parameter, std=0.02)
    return model.half().train(trains)
