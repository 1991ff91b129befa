"""Running a network in bfloat16 where that is quick, and right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def has_fast_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so only native instructions count."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def mixed_precision(device: torch.device, enabled: bool) -> Iterator[None]:
    """Autocast to bfloat16 if `enabled`, with a workaround for training on a CPU."""
    trains_on_cpu = enabled and device.type == "cpu" and torch.is_grad_enabled()
    with (
        torch.autocast(device.type, torch.bfloat16, enabled),
        _TwoSlicesInFloat32() if trains_on_cpu else nullcontext(),
    ):
        yield


class _TwoSlicesInFloat32(TorchFunctionMode):
    """Given exactly two slices, oneDNN's bfloat16 weight gradient depends on uninitialised memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # A frozen backbone is left alone, so that its features are the same whoever computes them.
        learns = func in (torch.conv3d, torch.conv_transpose3d) and args[1].requires_grad
        if learns and args[0].shape[-3] == 2 and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})
