"""Time the default backbone and its head beside the same layers in plain eager float32 PyTorch.

Run from the checkout with `python -m benchmarks.network_speed`.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from cspca.networks import RefinedNetwork, build_backbone
from cspca.workflows.allocator import reuse_freed_memory
from cspca.workflows.feature_cache import FeatureCache
from cspca.workflows.inferer import FieldInferer, best_device, has_fast_bfloat16
from cspca.workflows.losses import BackboneLoss, RefinementLoss
from tests.networks import plain

Run = Callable[[], Tensor]


def training_step(predict: Run, trained: nn.Module, loss: nn.Module, label: Tensor) -> Run:
    optimizer = torch.optim.AdamW(trained.parameters(), 5e-5, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        logits = predict()
        loss(logits, label).backward()
        optimizer.step()
        return logits.detach()

    return step


def sample(batch: int, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    image = torch.randn(batch, 3, *size, device=best_device())
    return image, (image[:, :1] > 2).long()


def jobs(options: argparse.Namespace, cache_dir: Path) -> Iterator[tuple[str, Run, Run]]:
    """Each job's name, its plain version and ours."""
    ours = RefinedNetwork(build_backbone()).to(best_device())
    theirs = copy.deepcopy(ours).to(memory_format=torch.contiguous_format)

    def predictors(image: Tensor, slow: Callable, fast: Callable) -> tuple[Run, Run]:
        field = image.shape[2:]
        return (
            partial(FieldInferer(field, "float32"), image, slow),
            partial(FieldInferer(field, options.precision), image, fast),
        )

    def plain_logits(image: Tensor) -> Tensor:
        return plain.backbone(theirs.backbone, image)[0]

    image, label = sample(1, options.field)
    yield "Backbone inference", *map(torch.no_grad(), predictors(image, plain_logits, ours.backbone))

    # Both sides start from stored features: the plain one from memory, ours from its files.
    features = plain.backbone(theirs.backbone, image)
    ours.feature_cache = FeatureCache(cache_dir, "benchmark", budget_gb=4)
    slow, fast = predictors(
        image,
        lambda _: torch.cat([plain.refine(theirs.head, *features), features[0]], dim=1),
        partial(ours, with_bare=True),
    )
    step = partial(training_step, loss=RefinementLoss(2.0, 0.9, 0.01), label=label)
    yield "Refinement step", step(slow, theirs.head), step(fast, ours.head)

    image, label = sample(2, options.patch)
    slow, fast = predictors(image, plain_logits, ours.backbone)
    step = partial(training_step, loss=BackboneLoss(2.0, 0.9), label=label)
    yield (
        "Backbone training step",
        step(slow, theirs.backbone.requires_grad_()),
        step(fast, ours.backbone.requires_grad_()),
    )


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run().sum().item()  # Reading a value waits for a GPU.
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--field", type=int, nargs=3, default=(32, 128, 128))
    parser.add_argument("--patch", type=int, nargs=3, default=(16, 64, 64))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    reuse_freed_memory()  # As the bundles do. It is process-wide, so the baseline gains too.
    device = best_device()
    print(
        f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads, precision "
        f"{options.precision} (native bfloat16: {has_fast_bfloat16(device)}), medians of {options.repeats}\n"
    )
    print("| Job | Plain (s) | cspca (s) | Speed-up | Mean logit difference |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache_dir:
        for name, slow, fast in jobs(options, Path(cache_dir)):
            difference = (slow() - fast()).abs().mean().item()  # Also the warm-up, which fills the cache.
            pairs = [(seconds(slow), seconds(fast)) for _ in range(options.repeats)]
            before, after = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {name} | {before:.3f} | {after:.3f} | {before / after:.1f}x | {difference:.1e} |")


if __name__ == "__main__":
    main()
