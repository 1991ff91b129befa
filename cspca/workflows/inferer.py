"""Running a network on the field that it was trained on, as precisely and quickly as the hardware allows."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.data.utils import dense_patch_slices
from monai.inferers import Inferer, sliding_window_inference
from torch import Tensor

from analysis.errors import InputError
from analysis.parallel import usable_cores
from cspca.networks.base import plain
from cspca.networks.frame import is_framed
from cspca.networks.precision import fastest_type, mixed_precision
from cspca.runner.config import RunningConfig

FIELD_OVERLAP = 0.25
_MOST_WORKERS = 12


def best_device() -> torch.device:
    """CUDA if PyTorch can use it, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def loader_workers(device: str | torch.device) -> int:
    """A GPU needs feeding; on a CPU, workers would only take cores from the network."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return (
        0
        if torch.device(device).type == "cpu"
        else max(1, min(_MOST_WORKERS, usable_cores() // processes - 1))
    )


def field_slices(shape: Sequence[int], field: Sequence[int]) -> list[tuple[slice, ...]]:
    """The fields with which inference covers a prepared study."""
    return dense_patch_slices(shape, field, [int(size * (1 - FIELD_OVERLAP)) for size in field])


class FieldInferer(Inferer):
    """Covers a study that is larger than `field` with several, and blends their logits.

    `precision` is "auto", "float32", "bfloat16" or "float16". Further arguments go to the network.
    """

    def __init__(self, field: Sequence[int], precision: str = "auto", **network_arguments: Any) -> None:
        if precision not in ("auto", "float32", "bfloat16", "float16"):
            raise InputError(f"--precision must be auto, float32, bfloat16 or float16, not {precision!r}")
        self.field = tuple(field)
        self.precision = precision
        self.network_arguments = network_arguments

    def type_on(self, device: torch.device) -> torch.dtype:
        return fastest_type(device) if self.precision == "auto" else getattr(torch, self.precision)

    def __call__(self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        def predict(field: Tensor) -> Tensor:
            with mixed_precision(field.device, self.type_on(field.device)):
                return network(field, *args, **self.network_arguments, **kwargs)

        inputs = plain(inputs)
        if inputs.is_cuda and self.precision == "float32":
            # cuDNN would round to TF32. This is process-wide, since it must also hold in the backward pass.
            torch.backends.cudnn.allow_tf32 = False
        if is_framed(inputs) or inputs.shape[2:] == self.field:
            return predict(inputs)
        blended = sliding_window_inference(inputs, self.field, 1, predict, FIELD_OVERLAP, mode="gaussian")
        assert isinstance(blended, Tensor)
        return blended


def log_odds(logits: Tensor) -> Tensor:
    """Lesion minus background, for each pair of channels: the model's, then the bare backbone's if given."""
    return logits[:, 1::2] - logits[:, 0::2]


def lesion_maps(logits: Tensor) -> np.ndarray:
    """`log_odds` of a batch of one study, as a decision takes them."""
    return log_odds(logits)[0].cpu().numpy()


def scale_loss_in_float16(config: RunningConfig, device: torch.device) -> None:
    """Small gradients would round to zero. MONAI's trainer scales them if told that it mixes precision."""
    inferer = config.parser.get_parsed_content("train::inferer", default=None)
    if isinstance(inferer, FieldInferer) and inferer.type_on(device) == torch.float16:
        trainer = config.parser.get_parsed_content("train::trainer")

        @trainer.on(Events.STARTED)
        def give_scaler() -> None:
            # The inferer has its own autocast, which leaves the loss in float32.
            trainer.amp, trainer.amp_kwargs = True, {"enabled": False}
            trainer.scaler = torch.amp.GradScaler(device.type)


def precision_in_effect(config: RunningConfig, device: torch.device | str | None) -> dict[str, str]:
    """`precision`, as the config's inferer has it on `device`."""
    for inferer in map(config.built, ("inferer", "train::inferer", "field_inferer")):
        if isinstance(inferer, FieldInferer):
            return {"precision": str(inferer.type_on(torch.device(device or "cpu"))).removeprefix("torch.")}
    return {}
