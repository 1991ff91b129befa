"""Trains the shipped gland finder anew, on the simulator alone: `python -m cspca.glands.rebuild`."""

import argparse
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from analysis.files import written_whole
from cspca.data.volume import Volume
from cspca.glands.shipped import SHIPPED_WEIGHTS
from cspca.glands.training import BATCH, Example, fit
from cspca.glands.views import zone_view
from cspca.networks.allocator import reuse_freed_memory
from cspca.networks.gland import ZoneNetwork
from cspca.simulator.noise import smooth_noise
from cspca.simulator.scanner import Scanner
from cspca.simulator.sites import Site
from cspca.simulator.slab import Slab, draw_slab

STEPS = 7000
_SITE = Site(
    field_of_view_mm=(70, 190),
    matrix=(130, 200),
    slice_mm=(2, 5),
    shading=(0.03, 0.35),
    endorectal_share=0.08,
    endorectal_gain=(1, 6),
)
_NO_PELVIS = 0.06
_CUT_SHORT = 0.2
_KEPT_FOR_REUSE = 300


def _example(rng: np.random.Generator) -> Example:
    slab = draw_slab(rng, _SITE, has_cancer=rng.random() < 0.5)
    if rng.random() < _NO_PELVIS:
        slab = _no_pelvis(rng, slab)
    scanner = Scanner(rng, _SITE, slab)
    slices = slab.grid.shape[0]
    cut = rng.integers(0, slices // 4 + 1, 2) * (rng.random() < _CUT_SHORT)
    box = (slice(cut[0], slices - cut[1]), *(slice(0, size) for size in scanner.t2w_grid.shape[1:]))
    view = zone_view(Volume(scanner.t2w()[box], scanner.t2w_grid.cropped(box), "a phantom"))
    return Example(view.array, view.grid.take(slab.zones, slab.grid, nearest=True))


def _no_pelvis(rng: np.random.Generator, slab: Slab) -> Slab:
    """Random organs, from which the network learns that not every scan has a prostate."""

    def field(low_mm: float, high_mm: float) -> np.ndarray:
        return smooth_noise(rng, slab.grid.shape, slab.grid.voxel_mm, rng.uniform(low_mm, high_mm))

    layers = np.digitize(field(12, 45) + rng.uniform(0, 0.5) * field(4, 10), np.sort(rng.normal(size=7)))
    t2w = rng.uniform(0, 1.3, 8)[layers] * np.exp(rng.uniform(0, 0.3, 8)[layers] * field(1.5, 5))
    return replace(slab, t2w=t2w, zones=np.zeros_like(slab.zones))


def _batches(rng: np.random.Generator) -> Iterator[list[Example]]:
    """One new man for every step, since drawing him costs about as much as learning from him."""
    recent: deque[Example] = deque(maxlen=_KEPT_FOR_REUSE)
    while True:
        recent.append(_example(rng))
        yield [recent[index] for index in rng.integers(len(recent), size=BATCH)]


def main() -> None:
    """Train from a fixed seed, and write the weights in half precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--out", type=Path, default=SHIPPED_WEIGHTS)
    arguments = parser.parse_args()
    reuse_freed_memory()
    torch.manual_seed(0)
    rng, network = np.random.default_rng(0), ZoneNetwork().initialised()
    fit(
        network,
        _batches(rng),
        rng,
        steps=arguments.steps,
        crop=(24, 80, 80),
        learning_rate=0.004,
        learn_zones=True,
    )
    state = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    with written_whole(arguments.out) as scratch, scratch.open("wb") as file:
        torch.save(
            {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in state.items()},
            file,
        )


if __name__ == "__main__":
    main()
