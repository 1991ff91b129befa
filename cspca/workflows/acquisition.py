"""The same man as another scanner might have imaged him."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from monai import transforms

from analysis.prepared import PreparedStudy
from cspca.networks.base import plain
from cspca.workflows.transforms import Item
from cspca.workflows.warping import warped

_B_VALUE_CHANGE = 500
_TISSUE_ADC = (500, 2500)
_SHIFT_MM = (1.5, 2.5, 2.5)


class RandAcquisitiond(transforms.Randomizable, transforms.Transform):
    """Changes the signal of `study`, so it comes before normalisation. Each change has the chance `prob`."""

    def __init__(self, prob: float) -> None:
        self.prob = prob
        self.shading = transforms.RandBiasField(degree=2, coeff_range=(-0.12, 0.12), prob=prob)
        self.coarser = transforms.RandSimulateLowResolution(
            prob / 2, downsample_mode="trilinear", upsample_mode="trilinear", zoom_range=(0.6, 1)
        )

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Self:
        super().set_random_state(seed, state)
        for part in (self.shading, self.coarser):
            part.set_random_state(state=self.R)
        return self

    def __call__(self, item: Item) -> Item:
        study: PreparedStudy = item["study"]
        signal = dict(study.signal)
        if {"hbv", "adc"} <= signal.keys() and self.R.random() < self.prob:
            further_b = self.R.uniform(-_B_VALUE_CHANGE, _B_VALUE_CHANGE)
            signal["hbv"] = signal["hbv"] * np.exp(-1e-6 * further_b * signal["adc"].clip(*_TISSUE_ADC))
        for name in filter(signal.__contains__, ("t2w", "hbv")):  # Shading cancels in the ADC, a ratio.
            signal[name] = np.asarray(self.shading(signal[name][None]))[0]
        if diffusion := [name for name in signal if name != "t2w"]:
            images = self.coarser(torch.from_numpy(np.stack([signal[name] for name in diffusion])))
            if self.R.random() < self.prob:
                voxels = self.R.uniform(-1, 1, 3) * _SHIFT_MM / study.grid.voxel_mm
                images = warped(plain(images), voxels.tolist(), padding="border")
            signal |= zip(diffusion, np.asarray(images), strict=True)
        return {**item, "study": replace(study, signal=signal)}
