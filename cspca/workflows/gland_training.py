"""Training the gland finder from a cohort's gland masks."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.losses import DiceCELoss
from scipy import ndimage
from tqdm import tqdm

from analysis.errors import InputError
from cspca.data import masks
from cspca.data.cohort import PreparedCase
from cspca.data.geometry import resampled
from cspca.data.images import read_volume
from cspca.data.volume import Volume
from cspca.gland_finder import GlandFinder, coarse_view
from cspca.networks.gland import build_gland_network
from cspca.workflows import ranks
from cspca.workflows.cohorts import TrainingCohort

logger = logging.getLogger(__name__)

_BATCH = 4
_CENTRED_WITHIN_MM = 3


@ranks.once
def train_gland_finder(
    cohort: TrainingCohort,
    epochs: int,
    max_steps: int,
    crop: Sequence[int],
    learning_rate: float,
    seed: int,
    device: str | torch.device,
) -> GlandFinder:
    """As many passes over the training studies as the backbone had, up to `max_steps`."""
    examples = _examples(cohort.train)
    steps = min(max_steps, max(2, epochs * len(examples) // _BATCH))
    torch.manual_seed(seed)
    network, loss = build_gland_network().to(device), DiceCELoss(sigmoid=True, batch=True)
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps)
    augment = _augmentation(crop).set_random_state(seed)
    for _ in tqdm(range(steps), desc="Training the gland finder", unit="step", mininterval=1):
        chosen = (examples[index] for index in torch.randint(len(examples), (_BATCH,)))
        crops = [augment({"t2w": view.array[None], "gland": gland[None]}) for view, gland in chosen]
        t2w, gland = (torch.stack([each[0][key] for each in crops]).to(device) for key in ("t2w", "gland"))
        optimizer.zero_grad()
        loss(network(t2w), gland).backward()
        optimizer.step()
        schedule.step()
    finder = GlandFinder({name: tensor.cpu() for name, tensor in network.state_dict().items()})
    errors = [centre_error_mm(finder, *example) for example in _examples(cohort.tune)]
    logger.info(
        "The gland finder is within %d mm of the gland's centre in %d of %d tune studies.",
        *(_CENTRED_WITHIN_MM, sum(error <= _CENTRED_WITHIN_MM for error in errors), len(errors)),
    )
    return finder


def centre_error_mm(finder: GlandFinder, view: Volume, gland: np.ndarray) -> float:
    try:
        found = finder.in_view(view)
    except InputError:
        return np.inf
    centre, truth = found.grid.to_lps(ndimage.center_of_mass(found.array)), ndimage.center_of_mass(gland)
    return float(np.linalg.norm(centre - view.grid.to_lps(truth)))


def _examples(studies: Sequence[PreparedCase]) -> list[tuple[Volume, np.ndarray]]:
    def read(sources: dict[str, Any]) -> tuple[Volume, np.ndarray]:
        view = coarse_view(read_volume(sources["t2w"], "t2w"))
        return view, resampled(masks.as_gland(read_volume(sources["gland"])), view.grid, nearest=True)

    with ThreadPoolExecutor(4) as pool:
        examples = pool.map(read, [study.case.sources for study in studies])
        return list(tqdm(examples, total=len(studies), desc="Reading glands", unit="study"))


def _augmentation(crop: Sequence[int]) -> transforms.Compose:
    keys = ("t2w", "gland")
    return transforms.Compose(
        [
            # Padding beyond the crop lets the gland fall anywhere in it, even in a small field of view.
            transforms.SpatialPadd(keys, [size * 3 // 2 for size in crop]),
            transforms.RandCropByPosNegLabeld(keys, "gland", crop, pos=2, neg=1),
            transforms.RandFlipd(keys, prob=0.5, spatial_axis=2),
            transforms.RandScaleIntensityd("t2w", 0.3, prob=1),
            transforms.EnsureTyped(keys, dtype=torch.float32, track_meta=False),
        ]
    )
