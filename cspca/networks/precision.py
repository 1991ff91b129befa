"""Running a network in 16 bits where that is quick, and right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FIRST_WITH_TENSOR_CORES = (7, 0)


def fastest_type(device: torch.device) -> torch.dtype:
    """An emulated type is slower than float32, so only native instructions count."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        if torch.cuda.get_device_capability(device) >= _FIRST_WITH_TENSOR_CORES:
            return torch.float16
    # PyTorch 2.8 has no public way to ask. Every processor with AMX also has these instructions.
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast to `dtype`, with a workaround for training on a CPU."""
    is_mixed = dtype != torch.float32
    needs_workaround = dtype == torch.bfloat16 and device.type == "cpu" and torch.is_grad_enabled()
    with (
        torch.autocast(device.type, dtype if is_mixed else torch.bfloat16, is_mixed),
        _TwoSlicesInFloat32() if needs_workaround else nullcontext(),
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
