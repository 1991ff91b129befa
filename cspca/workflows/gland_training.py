"""Adapting the shipped gland finder to a cohort's own gland masks."""

import copy
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from analysis.errors import InputError
from analysis.masks import mask_dice
from analysis.parallel import in_order
from cspca.data import masks
from cspca.data.cohort import PreparedCase
from cspca.data.dicom.series import list_series
from cspca.data.geometry import resampled
from cspca.data.reading import read_volumes
from cspca.data.volume import Volume
from cspca.glands.finder import GlandFinder
from cspca.glands.shipped import shipped_finder
from cspca.glands.training import BATCH, Example, fit
from cspca.glands.views import zone_view
from cspca.networks.gland import ZoneNetwork
from cspca.workflows import ranks
from cspca.workflows.cohorts import TrainingCohort

logger = logging.getLogger(__name__)

_LEAST_TUNE_MASKS = 3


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
    """As many passes over the training masks as the backbone had, up to `max_steps`.

    The result is kept only if it outlines the tune set better. Phantoms have nothing new to teach.
    """
    shipped = shipped_finder()
    train, tune = (
        [study for study in part if study.case.gland and not study.phantom]
        for part in (cohort.train, cohort.tune)
    )
    steps = min(max_steps, epochs * len(train) // BATCH)
    if not steps or len(tune) < _LEAST_TUNE_MASKS:
        return shipped
    examples = list(tqdm(in_order(_example, train, 4), "Reading glands", len(train), unit="study"))
    rng, network = np.random.default_rng(seed), copy.deepcopy(shipped.network).requires_grad_().to(device)
    assert isinstance(network, ZoneNetwork)
    batches = (
        [examples[index] for index in rng.integers(len(examples), size=BATCH)] for _ in itertools.count()
    )
    fit(network, batches, rng, steps=steps, crop=crop, learning_rate=learning_rate, learn_zones=False)
    adapted = GlandFinder({name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()})
    scans = map(_scan_and_gland, tune)
    before, after = np.mean(
        [[gland_dice(finder, *scan) for finder in (shipped, adapted)] for scan in scans], axis=0
    )
    logger.info(
        "Gland Dice on the tune set: %.3f as shipped, %.3f once adapted. The better finder is kept.",
        *(before, after),
    )
    return adapted if after > before else shipped


def gland_dice(finder: GlandFinder, t2w: Volume, gland: Volume) -> float:
    """On the scan's own grid. A refusal counts as 0."""
    try:
        found, truth = (resampled(mask, t2w.grid, nearest=True) > 0 for mask in (finder(t2w), gland))
    except InputError:
        return 0.0
    return mask_dice(found, truth)


def _scan_and_gland(study: PreparedCase) -> tuple[Volume, Volume]:
    volumes, _ = read_volumes(replace(study.case, hbv=None, adc=None), list_series)
    return volumes["t2w"], masks.as_gland(volumes["gland"])


def _example(study: PreparedCase) -> Example:
    t2w, gland = _scan_and_gland(study)
    view = zone_view(t2w)
    return Example(view.array, resampled(gland, view.grid, nearest=True))
