"""Time the default backbone and its head beside the same layers in plain eager float32 PyTorch.

Run from the checkout with `python -m benchmarks.network_speed`.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Job, compare, print_table
from cspca.networks import RefinedNetwork, build_backbone
from cspca.networks.allocator import reuse_freed_memory
from cspca.networks.precision import has_fast_bfloat16
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.inferer import FieldInferer, best_device
from cspca.workflows.losses import BackboneLoss, RefinementLoss
from tests.networks import plain

Predict = Callable[[Tensor], Tensor]


class Plain:
    """The published layers as they are usually written. Every refinement step runs the backbone again."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.network = RefinedNetwork(build_backbone()).to(device, memory_format=torch.contiguous_format)

    def backbone(self, image: Tensor) -> Tensor:
        return plain.backbone(self.network.backbone, image)[0]

    def refined(self, image: Tensor) -> Tensor:
        features = plain.backbone(self.network.backbone, image)
        return torch.cat([plain.refine(self.network.head, *features), features[0]], dim=1)


class Ours:
    """The networks as the configs run them."""

    def __init__(self, device: torch.device, precision: str, cache_dir: Path) -> None:
        reuse_freed_memory()
        torch.manual_seed(0)
        self.device, self.precision = device, precision
        self.network = RefinedNetwork(build_backbone()).to(device)
        self.network.feature_cache = FeatureCache(cache_dir, "benchmark", budget_gb=4)

    def backbone(self, image: Tensor) -> Tensor:
        return FieldInferer(image.shape[2:], self.precision)(image, self.network.backbone)

    def refined(self, image: Tensor) -> Tensor:
        return FieldInferer(image.shape[2:], self.precision, with_bare=True)(image, self.network)


Side = Plain | Ours


def random_image(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def inference(side: Side, shape: Sequence[int]) -> Callable[[], Tensor]:
    return torch.no_grad()(partial(side.backbone, random_image(shape, side.device)))


def refinement_step(side: Side, shape: Sequence[int]) -> Callable[[], Tensor]:
    loss = RefinementLoss(2.0, 0.9, 0.001)
    return _step(side.refined, side.network.head, loss, random_image(shape, side.device))


def backbone_step(side: Side, shape: Sequence[int]) -> Callable[[], Tensor]:
    trained = side.network.backbone.requires_grad_()
    return _step(side.backbone, trained, BackboneLoss(2.0, 0.9), random_image(shape, side.device))


def _step(predict: Predict, trained: nn.Module, loss: nn.Module, image: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(trained.parameters(), 5e-5, fused=True)
    label = (image[:, :1] > 2).long()

    def step() -> Tensor:
        optimizer.zero_grad()
        logits = predict(image)
        loss(logits, label).backward()
        optimizer.step()
        return logits.detach()

    return step


def set_up(job: Callable, make_side: Callable[[], Side], shape: Sequence[int]) -> Job:
    run = job(make_side(), shape)
    return lambda: run().softmax(1).cpu().numpy()  # Copying waits for a GPU.


def operations(job: Callable, shape: Sequence[int]) -> int:
    """Those of direct convolutions and products, leaving out a frozen backbone, whose features are stored."""
    side, image = Plain(torch.device("meta")), torch.empty(shape, device="meta")
    features = plain.backbone(side.network.backbone, image)
    side.network.backbone.requires_grad_(job is backbone_step)
    with FlopCounterMode(display=False) as counter:
        refines = job is refinement_step
        logits = plain.refine(side.network.head, *features) if refines else side.backbone(image)
        if logits.requires_grad:
            logits.sum().backward()
    return counter.get_total_flops()


RATE_SHAPE = (1, 128, 8, 64, 64)
RATE_OPERATIONS = 2 * 27 * 128 * torch.Size(RATE_SHAPE).numel()


def wide_convolution(device: torch.device, dtype: torch.dtype) -> Job:
    """The shape on which the library's direct convolution is at its best."""
    reuse_freed_memory()
    fast = {"dtype": dtype, "memory_format": torch.channels_last_3d}
    layer = nn.Conv3d(128, 128, 3, padding=1, bias=False).requires_grad_(False).to(device, **fast)
    image = random_image(RATE_SHAPE, device).to(**fast)
    return lambda: layer(image)[0, 0, 0, 0, 0].item()


def rows(options: argparse.Namespace, ours: Callable[[], Ours], rate: float) -> Iterator[Sequence[str]]:
    jobs = [
        ("Backbone inference", inference, (1, 3, *options.field)),
        ("Refinement step, from the second epoch", refinement_step, (1, 3, *options.field)),
        ("Backbone training step, two samples", backbone_step, (2, 3, *options.patch)),
        ("Backbone training step, two samples", backbone_step, (2, 3, *options.field)),
    ]
    for name, job, shape in jobs:
        sides = (partial(set_up, job, side, shape) for side in (partial(Plain, best_device()), ours))
        slow, fast = compare(*sides, repeats=options.repeats)
        yield (
            f"{name}, {' x '.join(map(str, shape[2:]))}",
            *(f"{each.seconds:.3f} s, {each.peak_mb / 1000:.1f} GB" for each in (slow, fast)),
            f"{slow.seconds / fast.seconds:.1f}x",
            f"{operations(job, shape) / fast.seconds / rate:.0%}",
            f"{abs(slow.result - fast.result).max():.0e}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--field", type=int, nargs=3, default=(32, 128, 128))
    parser.add_argument("--patch", type=int, nargs=3, default=(16, 64, 64))
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    device = best_device()
    dtype = torch.bfloat16 if options.precision == "auto" and has_fast_bfloat16(device) else torch.float32
    rate = RATE_OPERATIONS / compare(partial(wide_convolution, device, dtype))[0].seconds
    with tempfile.TemporaryDirectory() as cache_dir:
        print_table(
            f"Networks on {device} in {dtype}, where a direct convolution reaches {rate / 1e9:.0f} GFLOPS",
            ("Job", "Plain", "cspca", "Speed-up", "Share of that rate", "Largest change in probability"),
            rows(options, partial(Ours, device, options.precision, Path(cache_dir)), rate),
        )


if __name__ == "__main__":
    main()
