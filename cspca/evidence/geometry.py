"""The eleven numbers that describe a region's shape and its place in the gland."""

import math

import numpy as np

from analysis.masks import Region
from analysis.prepared import PreparedStudy


class Geometry:
    """Lengths are in mm along the prepared study's axes: to the head, the back and the patient's left."""

    def __init__(self, study: PreparedStudy) -> None:
        self.gland = study.gland
        self.voxel_mm = np.array(study.grid.voxel_mm)
        gland = Region.of(study.gland)
        self.centre = gland.indices.mean(axis=0)
        self.boundary = np.concatenate(_faces(gland))

    def __call__(self, region: Region) -> np.ndarray:
        indices, step = region.indices, self.voxel_mm
        centroid, volume = indices.mean(axis=0), len(indices) * step.prod()
        area = np.dot([len(faces) for faces in _faces(region)], step.prod() / step)
        # A voxel has a spread of its own, which keeps a flat region's elongation finite.
        spreads = np.linalg.eigvalsh(np.cov(indices * step, rowvar=False, bias=True) + np.diag(step**2 / 12))
        distance = np.linalg.norm((self.boundary - centroid) * step, axis=1).min()
        return np.array(
            [
                math.log(volume),
                *(np.ptp(indices, axis=0) + 1) * step,
                *(centroid - self.centre) * step,
                (36 * math.pi * volume**2) ** (1 / 3) / area,
                math.sqrt(spreads[-1] / spreads[0]),
                distance if self.gland[tuple(centroid.round().astype(int))] else -distance,
                region.within(self.gland).size / len(indices),
            ]
        )


def _faces(region: Region) -> list[np.ndarray]:
    """For each axis, the midpoints of the voxel faces that bound the region, as array indices."""
    return [
        np.argwhere(np.diff(region.mask, axis=axis, prepend=False, append=False)) + region.corner - half
        for axis, half in enumerate(np.eye(3) / 2)
    ]
