"""Stray voxels in a lesion mask, each of which would count as a cancer."""

from dataclasses import replace

import numpy as np

from analysis.decision import MIN_VOLUME_MM3
from analysis.errors import InputError
from analysis.regions import lesions
from cspca.data.geometry import trimmed
from cspca.data.volume import Volume

_SPECK_MM3 = 20
"""A ball of 3.4 mm. The smallest of PI-CAI's 232 lesions has 76 mm3."""


def without_specks(lesion: Volume) -> Volume:
    """The mask's largest piece always stays, unless it is less than any finding can be."""
    voxel_mm3 = lesion.grid.voxel_mm3
    largest, *others = sorted(lesions(lesion.array), key=lambda piece: -piece.size)
    if (volume := largest.size * voxel_mm3) < MIN_VOLUME_MM3:
        raise InputError(
            f"{lesion.name}: the lesion mask holds only stray voxels ({volume:.2g} mm3 at most in one "
            "piece); clear them, or outline the lesion"
        )
    specks = [piece for piece in others if piece.size == 1 or piece.size * voxel_mm3 < _SPECK_MM3]
    if not specks:
        return lesion
    labels = np.array(lesion.array)
    for speck in specks:
        labels[speck.box][speck.mask] = 0
    places = (lesion.grid.to_lps(speck.indices.mean(axis=0)).round().astype(int) for speck in specks[:5])
    named = [
        f"{speck.size * voxel_mm3:.2g} mm3 at LPS {tuple(place.tolist())}"
        for speck, place in zip(specks, places, strict=False)
    ]
    note = f"stray specks left out ({len(specks)}): {', '.join(named)}" + ", ..." * (len(specks) > len(named))
    return trimmed(replace(lesion, array=labels, notes=(*lesion.notes, note))) or lesion
