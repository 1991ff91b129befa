"""Training a `ZoneNetwork` on views of scans, whether simulated or a cohort's own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from monai.losses import DiceLoss
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from cspca.networks.gland import ZoneNetwork
from cspca.networks.precision import fastest_type, mixed_precision
from cspca.simulator.canvas import PERIPHERAL_ZONE
from cspca.simulator.noise import smooth_noise

BATCH = 4
_AWAY_FROM_GLAND = 0.15


class Example(NamedTuple):
    """A scan as the network sees it, and the truth on the same grid."""

    view: np.ndarray
    labels: np.ndarray
    """Above 0 in the gland."""


def fit(
    network: ZoneNetwork,
    batches: Iterator[Sequence[Example]],
    rng: np.random.Generator,
    *,
    steps: int,
    crop: Sequence[int],
    learning_rate: float,
    learn_zones: bool,
) -> None:
    """The network stays in the mode that it is in, so in evaluation mode it keeps its batch statistics."""
    network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    device = next(network.parameters()).device
    shape = [-(-size // stride) * stride for size, stride in zip(crop, network.stride, strict=True)]
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=0.05, fused=True)
    dtype = torch.promote_types(fastest_type(device), torch.bfloat16)  # float16 would need a scaled loss.
    warmup = steps / 50
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, 1 - step / steps)
    )
    for _ in tqdm(range(steps), desc="Training the gland finder", unit="step", mininterval=1):
        crops = [_varied(rng, _cropped(rng, example, shape)) for example in next(batches)]
        view, labels = (
            torch.from_numpy(np.stack(part))[:, None].to(device) for part in zip(*crops, strict=True)
        )
        with mixed_precision(device, dtype):
            logits = network(view.to(memory_format=torch.channels_last_3d))
        loss = _loss(logits[:, :1], labels > 0, view != 0)
        if learn_zones:
            loss = loss + 0.3 * _loss(logits[:, 1:], labels == PERIPHERAL_ZONE, labels > 0)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()


def _loss(logits: Tensor, truth: Tensor, counted: Tensor) -> Tensor:
    target = (truth & counted).float()
    entropy = F.binary_cross_entropy_with_logits(logits, target, counted.float(), reduction="sum")
    return DiceLoss(batch=True)(logits.sigmoid() * counted, target) + 2 * entropy / (counted.sum() + 1)


def _cropped(rng: np.random.Generator, example: Example, shape: Sequence[int]) -> Example:
    voxels = np.argwhere(example.labels[:, ::4, ::4]) * (1, 4, 4)
    if len(voxels) and rng.random() > _AWAY_FROM_GLAND:
        centre = voxels.mean(axis=0) + rng.uniform(-0.15, 0.15, 3) * shape
    else:
        centre = rng.uniform((0.4, 0.1, 0.1), (0.6, 0.9, 0.9)) * example.view.shape
    start = (centre - np.divide(shape, 2)).round().astype(int)
    box = tuple(slice(max(first, 0), first + size) for first, size in zip(start, shape, strict=True))
    before = np.maximum(-start, 0)
    padding = np.column_stack([before, np.subtract(shape, example.view[box].shape) - before])
    side = rng.choice([-1, 1])
    return Example(*(np.pad(part[box], padding)[..., ::side] for part in example))


def _varied(rng: np.random.Generator, example: Example) -> Example:
    """Contrasts and blotches that no scanner model gives, so that shape counts for more than brightness."""
    view, shape = example.view, example.view.shape
    varied = view * rng.uniform(0.75, 1.3) + rng.normal(0, 0.25)
    varied += rng.normal(0, 0.2) * np.sin(view * rng.uniform(0.8, 2) + rng.uniform(0, 2 * np.pi))
    for scale_mm, spread in ((40, 0.3), (8, 0.18), (2.5, 0.18)):
        varied += rng.uniform(0, spread) * smooth_noise(rng, shape, ZoneNetwork.spacing_mm, scale_mm)
    return example._replace(view=np.where(view == 0, 0, varied).astype(np.float32))
