"""The regions that a false positive is compared with: lesions, their mirror images and random controls."""

import numpy as np

from analysis.masks import CORNERS_TOUCH, Region, bounding_box, components

_PLACEMENT_TRIES = 500


def lesions(lesion_mask: np.ndarray) -> list[Region]:
    """The mask's 26-connected parts, which is how picai_eval counts lesions."""
    return components(lesion_mask > 0, structure=CORNERS_TOUCH)


def midplane(gland: np.ndarray, axis: int = 2) -> float:
    """The gland's centroid along `axis`, which runs from right to left in a prepared study."""
    profile = np.count_nonzero(gland, axis=tuple(other for other in range(3) if other != axis))
    return float(np.average(np.arange(len(profile)), weights=profile))


def mirrored(region: Region, gland: np.ndarray, lesion_mask: np.ndarray, axis: int = 2) -> Region | None:
    """The region reflected across the gland's midplane, kept inside the gland and outside lesions.

    `None` when half of it or more is lost, as happens to a lesion on the midline.
    """
    if not gland.any():
        return None
    corner = region.corner
    corner[axis] = round(2 * midplane(gland, axis)) - (region.box[axis].stop - 1)
    image = Region.placed(np.flip(region.mask, axis), corner, gland.shape).within(gland).outside(lesion_mask)
    return image if 2 * image.size > region.size else None


def random_control(region: Region, allowed: np.ndarray, rng: np.random.Generator) -> Region | None:
    """The same shape at a random place that lies wholly in `allowed`; `None` when no place is found."""
    bounds = bounding_box(allowed)
    first = np.array([side.start for side in bounds])
    last = np.array([side.stop for side in bounds]) - region.mask.shape
    if (last < first).any():
        return None
    for corner in rng.integers(first, last, size=(_PLACEMENT_TRIES, 3), endpoint=True):
        control = Region.placed(region.mask, corner, allowed.shape)
        if control.values(allowed).all():
            return control
    return None
