"""`torch.compile(model, backend="sparse_compile")`: Inductor with our passes, for this compile alone."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import remove_noop_ops

from sparse_compile.inductor import attention, fusion, sharing, streams
from sparse_compile.inductor.calls import products

# Later, Inductor drops the rounding of an activation whose result is widened, which then cannot be fused.
_HOOK = "joint_custom_pre_pass"


@functools.cache
def _library_hash() -> str:
    """Compiled code holds what the layers traced to, and the names of tilings."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in "blocksparse", "inductor", "kernels", "nn", "ops":
        for path in sorted([*(root / folder).rglob("*.py"), *(root / folder).glob("*.cu*")]):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def rewrite(graph: fx.Graph) -> None:
    if not products(graph):
        return
    remove_noop_ops(graph)  # Inductor's own next step; a dropout that is off is one
    sharing.share_quantized_inputs(graph)
    fusion.fuse_epilogues(graph)


class SparsePass(CustomGraphPass):
    """Runs after the user's own passes, whose place it takes."""

    def __init__(self, earlier: Sequence[Callable[[fx.Graph], None]]) -> None:
        self._earlier = earlier

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        rewrite(graph)
        if config.max_autotune or config.max_autotune_gemm:
            for node, call in products(graph):
                if call.is_tunable:
                    from sparse_compile.inductor import tuning  # needs NVIDIA's packages

                    call._replace(tiling=tuning.best_tiling(tuning.Problem.of(call))).write_to(node)

    def uuid(self) -> tuple[Any, ...] | None:
        """None turns Inductor's caches off, as a pass that cannot name itself does."""
        names = [
            earlier.uuid() if isinstance(earlier, CustomGraphPass) else None for earlier in self._earlier
        ]
        return (_library_hash(), *names) if all(names) else None


class _Backend:
    __name__ = "sparse_compile"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        attention.fuse_relative_attention(module)
        streams.straighten_streams(module)
        settings = torch._TorchCompileInductorWrapper(mode, options, None).config
        own = settings.get(_HOOK, getattr(config, _HOOK)) or []
        settings[_HOOK] = SparsePass(own if isinstance(own, list | tuple) else [own])
        return compile_fx(module, inputs, config_patches=settings)

    def reset(self) -> None:
        """`torch.compiler.reset` calls it, to free CUDA graphs."""
        if torch.cuda.is_initialized():
            torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


backend = _Backend()
