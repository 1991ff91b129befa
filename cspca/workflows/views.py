"""Fixed variants of each study, which give a head mistakes that its backbone was never trained out of."""

from collections.abc import Sequence

import numpy as np
from monai.transforms import Transform
from torch import Tensor

from cspca.networks.frame import is_framed, mirrored
from cspca.workflows.settings import whole_number
from cspca.workflows.transforms import Item, sequences_in


def with_views(items: Sequence[Item], count: int) -> list[Item]:
    """Each item `count` times, numbered for `Viewd`."""
    views = range(whole_number("recipes#NAME#views", count, at_least=1))
    return [{**item, "view": view} for item in items for view in views]


class Viewd(Transform):
    """View 0 is the study itself. Odd views are mirrored, and those from 2 on are degraded.

    A view depends on the case and its number alone, so the feature cache holds it from one epoch to the next.
    Both strengths are upper limits, in standard deviations of the sequence.
    """

    def __init__(self, shine_through: float, noise: float) -> None:
        self.shine_through = shine_through
        self.noise = noise

    def __call__(self, item: Item) -> Item:
        view, image, label = item.get("view", 0), item["image"], item["label"]
        if view >= 2:
            rng = np.random.default_rng([view, *item["prepared"].case.case_id.encode()])
            image = self._degraded(item, rng)
        if view % 2:
            image, label = mirrored(image[None])[0], label.flip(-1)
        return {**item, "image": image, "label": label}

    def _degraded(self, item: Item, rng: np.random.Generator) -> Tensor:
        """As at a lower b-value on a noisier scanner. Padding and missing sequences stay 0."""
        image = item["image"].clone()
        sequences, inside = sequences_in(image, item)
        signal = {name: sequence[inside] for name, sequence in sequences.items()}
        if {"t2w", "hbv"} <= signal.keys() and (hbv := signal["hbv"]).any():
            t2w, (mean, spread) = signal["t2w"], (hbv.mean(), hbv.std())
            if is_adopted := is_framed(image[None]):  # Its sequences may have any scale.
                t2w = t2w * (spread / (t2w.std() or 1))
            hbv += rng.uniform(0, self.shine_through) * t2w
            hbv /= hbv.std() or 1
            if is_adopted:
                hbv[:] = (hbv - hbv.mean()) * spread + mean
        for name, values in signal.items():
            values += rng.normal(0, rng.uniform(0, self.noise) * values.std(), values.shape)
            sequences[name][inside] = values
        return image
