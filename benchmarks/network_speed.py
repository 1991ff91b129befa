"""Time the paper's backbone and its head beside the same layers in eager PyTorch and in other runtimes.

    python -m benchmarks.network_speed [--precision float32] [--compile]

It uses a GPU if there is one. On a CPU it needs `pip install --no-deps openvino`.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from scipy.special import softmax
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import network_sides as sides
from benchmarks.harness import Job, Setup, compare, print_table
from benchmarks.network_sides import Ours, Plain, backbone_step, inference, refinement_step
from cspca.networks.allocator import reuse_freed_memory
from cspca.networks.precision import fastest_type
from cspca.workflows.inferer import best_device
from tests.networks import plain

OURS = "cspca"
RATE_SHAPE = (1, 128, 8, 64, 64)
RATE_OPERATIONS = 2 * 27 * 128 * torch.Size(RATE_SHAPE).numel()


def operations(job: Callable, shape: Sequence[int]) -> int:
    """Those of direct convolutions and products, leaving out a frozen backbone, whose features are stored."""
    side, image = Plain(torch.device("meta")), torch.empty(shape, device="meta")
    features = plain.backbone(side.network.backbone, image)
    side.network.backbone.requires_grad_(job is backbone_step)
    with FlopCounterMode(display=False) as counter:
        logits = plain.refine(side.network.head, *features) if job is refinement_step else side(image)
        if logits.requires_grad:
            logits.sum().backward()
    return counter.get_total_flops()


def wide_convolution(device: torch.device, dtype: torch.dtype) -> Job:
    """The shape on which the library's direct convolution is at its best."""
    reuse_freed_memory()
    fast = {"dtype": dtype, "memory_format": torch.channels_last_3d}
    layer = nn.Conv3d(128, 128, 3, padding=1, bias=False).requires_grad_(False).to(device, **fast)
    image = sides.random_image(RATE_SHAPE, device).to(**fast)
    return lambda: layer(image)[0, 0, 0, 0, 0].item()


def contenders(job: Callable, shape: Sequence[int], options: argparse.Namespace) -> dict[str, Setup]:
    device, dtype = options.device, options.dtype
    ours = partial(Ours, device, dtype, options.cache_dir)
    makers = {OURS: ours}
    if job is inference and device.type == "cpu":
        makers[f"{OURS} as a library"] = partial(ours, as_library=True)
    for each in dict.fromkeys((torch.float32, dtype)):
        makers[f"Eager, {str(each).removeprefix('torch.')}"] = partial(Plain, device, each)
    if options.compile and job is not refinement_step:
        makers["Compiled"] = partial(sides.compiled, partial(Plain, device, dtype))
        makers[f"{OURS}, compiled"] = partial(sides.compiled, ours)
    setups = {name: partial(sides.set_up, job, maker, shape) for name, maker in makers.items()}
    if job is inference and device.type == "cpu":
        setups["OpenVINO"] = partial(sides.openvino, dtype, shape)
        setups["ONNX Runtime"] = partial(sides.onnx_runtime, shape)
    return setups


def rows(options: argparse.Namespace, rate: float) -> Iterator[Sequence[str]]:
    jobs = [
        ("Backbone inference", inference, (1, 3, *options.field)),
        ("Refinement step, from the second epoch", refinement_step, (1, 3, *options.field)),
        ("Backbone training step, two samples", backbone_step, (2, 3, *options.patch)),
        ("Backbone training step, two samples", backbone_step, (2, 3, *options.field)),
    ]
    for name, job, shape in jobs:
        setups = contenders(job, shape, options)
        timings = dict(zip(setups, compare(*setups.values(), repeats=options.repeats), strict=True))
        exact, work = softmax(timings["Eager, float32"].result, axis=1), operations(job, shape)
        for side, timing in timings.items():
            yield (
                f"{name}, {' x '.join(map(str, shape[2:]))}" if side == OURS else "",
                side,
                f"{timing.seconds:.3f} s, {timing.peak_mb / 1000:.1f} GB",
                f"{timing.seconds / timings[OURS].seconds:.2f}x",
                f"{work / timing.seconds / rate:.0%}",
                f"{abs(softmax(timing.result, axis=1) - exact).max():.0e}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--field", type=int, nargs=3, default=(32, 128, 128))
    parser.add_argument("--patch", type=int, nargs=3, default=(16, 64, 64))
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    parser.add_argument("--compile", action="store_true", help="add both sides under torch.compile")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    options.device = device = best_device()
    options.dtype = dtype = fastest_type(device) if options.precision == "auto" else torch.float32
    rate = RATE_OPERATIONS / compare(partial(wide_convolution, device, dtype))[0].seconds
    with tempfile.TemporaryDirectory() as cache_dir:
        options.cache_dir = Path(cache_dir)
        print_table(
            f"Networks on {device} in {dtype}, where a direct convolution reaches {rate / 1e9:.0f} GFLOPS",
            ("Job", "Side", "Time", "Over ours", "Share of that rate", "Largest change in probability"),
            rows(options, rate),
        )


if __name__ == "__main__":
    main()
