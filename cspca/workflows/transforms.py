"""From a prepared study to the network's input."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor

from analysis.errors import InputError
from analysis.prepared import SEQUENCES, PreparedStudy
from cspca.data.geometry import reach
from cspca.data.normalisation import normalised
from cspca.networks.frame import Frame, is_framed
from cspca.workflows.inferer import field_slices

Item = Mapping[Hashable, Any]
SCENARIOS = ("ideal", *(f"{fault}_{name}" for fault in ("missing", "artifact") for name in SEQUENCES))
PADDING = -1
"""The label of voxels outside the scan, which no loss sees."""


class LoadStudyd(Transform):
    """Read `item["prepared"]` into `study`, and its lesion mask into `label`."""

    def __call__(self, item: Item) -> Item:
        study = item.get("study") or PreparedStudy.load(item["prepared"].path)
        lesion = False if study.lesion is None else study.lesion > 0
        label = np.where(study.inside, lesion, np.int8(PADDING))
        return {**item, "study": study, "label": torch.from_numpy(label)[None]}


class NormaliseSequencesd(Transform):
    """Make `image` by the rule of `item["preparation"]`, which is that of the weights."""

    def __call__(self, item: Item) -> Item:
        study = item["study"]
        if item["preparation"].intake:
            image = Frame.of(study.model_input, study.grid, item.get("folds_left_out", ())).packed()
        else:
            image = torch.from_numpy(normalised(study, item["preparation"].normalisation))
        return {**item, "image": image}


def sequences_in(image: Tensor, item: Item) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each sequence of a study's `image`, sharing its memory, and where they are no padding."""
    if not is_framed(image[None]):
        return dict(zip(SEQUENCES, image.numpy(), strict=True)), item["study"].inside
    model_input = item["study"].model_input
    channels = zip(item["preparation"].intake.channels, Frame.unpack(image).voxels.numpy(), strict=True)
    return dict(channels), reach(model_input.scanned, model_input.grid)


class RandFieldd(Randomizable, Transform):
    """Keep `image` and `label` alone, cut to one of the fields that inference would use."""

    def __init__(self, field: Sequence[int]) -> None:
        self.field = field

    def __call__(self, item: Item) -> Item:
        if is_framed(item["image"][None]):  # An adopted model answers on the whole field at once.
            return {key: item[key] for key in ("image", "label")}
        fields = field_slices(item["image"].shape[1:], self.field)
        box = (slice(None), *fields[self.R.randint(len(fields))])
        return {key: item[key][box] for key in ("image", "label")}


class RandModalityDropoutd(Randomizable, Transform):
    """Zero each sequence with probability `prob`, drawing again if that would leave none."""

    def __init__(self, prob: float) -> None:
        if not 0 <= prob < 1:
            raise ValueError(f"modality dropout must be at least 0 and below 1, not {prob}")
        self.prob = prob

    def __call__(self, item: Item) -> Item:
        kept = np.zeros(len(SEQUENCES), dtype=bool)
        while not kept.any():
            kept = self.R.random(len(SEQUENCES)) >= self.prob
        return {**item, "image": item["image"] * torch.from_numpy(kept).view(-1, 1, 1, 1)}


class Scenariod(Transform):
    """Spoil one sequence of `image` as the named scenario says, the same way for a case under any model."""

    def __init__(self, name: str, noise_sd: float) -> None:
        if name not in SCENARIOS:
            raise InputError(f"--scenario must be one of {', '.join(SCENARIOS)}, not {name!r}")
        self.fault, _, self.sequence = name.partition("_")
        self.noise_sd = noise_sd

    def __call__(self, item: Item) -> Item:
        if self.fault == "ideal":
            return item
        image = item["image"].clone()
        sequences, inside = sequences_in(image, item)
        if (channel := sequences.get(self.sequence)) is None:
            return item
        if self.fault == "missing":
            channel[:] = 0
        elif self.sequence in item["study"].signal:
            rng = np.random.default_rng(list(f"{self.sequence} {item['prepared'].case.case_id}".encode()))
            noise = self.noise_sd * rng.standard_normal(channel.shape, dtype=np.float32)
            channel += noise * inside
        return {**item, "image": image}


def one_study(batch: Sequence[Item]) -> Item:
    """Collate a batch of one, leaving the study and its case as they are."""
    (item,) = batch
    return {**item, "image": item["image"][None], "label": item["label"][None]}
