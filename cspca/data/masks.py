"""Gland and lesion masks: what counts as one, and what preparation did to it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.masks import CORNERS_TOUCH, components
from cspca.data.geometry import resampled, trimmed
from cspca.data.sources import SEGMENT_MARK
from cspca.data.volume import Volume

WARNING = "warning: "
"""What a note starts with when a mask looks wrong, or part of it did not reach the prepared study."""
_GLAND_ML = (3, 500)
_SPECK_SHARE = 0.1
_LEAST_BOX_FILL = 1 / 3
_MAX_LESION_SHARE = 0.9
_CLEAR_OF_GLAND_MM = 5.0
"""Of PI-CAI's 232 lesions, 231 come within 3 mm of their gland mask."""
_WHOLE_NUMBER_TOLERANCE = 1e-3


def warnings_in(notes: Sequence[str]) -> list[str]:
    """The notes that are marked as warnings, without the mark."""
    return [note.removeprefix(WARNING) for note in notes if note.startswith(WARNING)]


def as_mask(volume: Volume) -> Volume | None:
    """The mask's labels as uint8, cut to their box. `None` if it is all zero, whatever its grid."""
    if (box := trimmed(volume)) is None:
        return None
    labels = box.array
    if labels.dtype.kind == "f":
        labels = np.rint(labels)
        if (error := np.abs(box.array - labels)).max() > _WHOLE_NUMBER_TOLERANCE:
            raise InputError(
                f"{volume.name}: a mask holds whole numbers, but this one has values such as"
                f" {box.array.flat[error.argmax()]:.3g}; threshold it, or resample it by nearest neighbour"
            )
    if labels.min() < 0:
        raise InputError(f"{volume.name}: a mask has no negative values, but this one has {labels.min():g}")
    if labels.max() > 255:
        labels = np.minimum(labels, 255)
    return trimmed(replace(box, array=labels.astype(np.uint8)))


def as_gland(volume: Volume) -> Volume:
    """The union of the mask's labels, without stray specks."""
    if (mask := as_mask(volume)) is None:
        raise InputError(f"{volume.name}: the gland mask is empty")
    filled = mask.array > 0
    pieces, count = ndimage.label(filled, CORNERS_TOUCH)
    sizes = np.bincount(pieces[filled]) if count > 1 else np.array([0, np.count_nonzero(filled)])
    kept = sizes >= _SPECK_SHARE * sizes.max()
    millilitres = sizes * mask.grid.voxel_mm3 / 1000
    if not _GLAND_ML[0] <= millilitres[kept].sum() <= _GLAND_ML[1]:
        raise InputError(
            f"{volume.name}: the gland mask measures {millilitres[kept].sum():.1f} mL;"
            f" a prostate has {_GLAND_ML[0]} to {_GLAND_ML[1]} mL"
        )
    if not (stray := millilitres[~kept].sum()):
        return replace(mask, array=filled)
    notes = (*mask.notes, f"{stray:.2g} mL of stray specks left out")
    return trimmed(replace(mask, array=kept[pieces], notes=notes)) or mask


def shape_warnings(gland: Volume) -> list[str]:
    """A ball fills 52% of its box. A segmentation that leaks into the bladder or rectum fills far less."""
    fill = gland.array.mean()
    if fill >= _LEAST_BOX_FILL:
        return []
    return [f"{WARNING}the gland mask is not shaped like a prostate: it fills only {fill:.0%} of its box"]


def check_not_the_gland(lesion: Volume, gland: Volume) -> None:
    """Refuse a lesion mask that covers so much of the gland that it may be the gland's."""
    if (
        lesion.array.size * lesion.grid.voxel_mm3
        < _MAX_LESION_SHARE * gland.array.sum() * gland.grid.voxel_mm3
    ):
        return
    if (share := np.mean(resampled(lesion, gland.grid, nearest=True)[gland.array] > 0)) > _MAX_LESION_SHARE:
        raise InputError(
            f"{lesion.name}: the lesion mask covers {share:.0%} of the gland in {gland.name}; if it holds the"
            f" gland too, end its path in the manifest with {SEGMENT_MARK} and the lesion's name or value"
        )


def stray_lesion_warnings(lesion: Volume, gland: Volume) -> list[str]:
    """A mask whose array was flipped, or whose header is another series', mostly lands beside the gland."""
    in_gland, notes = resampled(gland, lesion.grid, nearest=True), []
    for piece in components(lesion.array > 0, structure=CORNERS_TOUCH):
        if (share := piece.values(in_gland).mean()) >= 0.5:
            continue
        place = f"has only {share:.0%} of itself in"
        if not share:
            rim = np.argwhere(gland.array & ~ndimage.binary_erosion(gland.array))
            gap = KDTree(gland.grid.to_lps(rim)).query(lesion.grid.to_lps(piece.indices))[0].min()
            place = f"lies {gap:.0f} mm clear of" if gap > _CLEAR_OF_GLAND_MM else "lies just outside"
        size = piece.size * lesion.grid.voxel_mm3
        notes.append(f"{WARNING}a lesion of {size:,.0f} mm3 {place} the gland; look at both masks")
    return sorted(notes)


def voxels_on_scan(lesion: Volume, scan: Grid) -> np.ndarray:
    """The whole lesion mask, as flat indices into `scan`."""
    box = scan.box_around(lesion.grid)
    indices = np.argwhere(resampled(lesion, scan.cropped(box), nearest=True)) + [side.start for side in box]
    if not len(indices):
        raise InputError(
            f"{lesion.name}: no voxel of this lesion mask lies on the T2W; is it another study's?"
        )
    return np.ravel_multi_index(tuple(indices.T), scan.shape)


def lesion_losses(lesion: Volume, grid: Grid, inside: np.ndarray) -> list[str]:
    """A note for each lesion that `grid` loses, clips or splits."""
    pieces, count = ndimage.label(lesion.array, CORNERS_TOUCH)
    voxels = np.argwhere(pieces)
    owners = pieces[tuple(voxels.T)]
    places = grid.to_indices(lesion.grid.to_lps(voxels)).T
    seen = ndimage.map_coordinates(inside, places, order=0, mode="grid-constant")
    sizes, seen_sizes = np.bincount(owners), np.bincount(owners, weights=seen)
    prepared = resampled(replace(lesion, array=pieces), grid, nearest=True) * inside
    boxes = ndimage.find_objects(prepared, count)

    notes = []
    for number, box in enumerate(boxes, start=1):
        name = f"a lesion of {sizes[number] * lesion.grid.voxel_mm3:,.0f} mm3"
        if box is None:
            cause = (
                "falls between the prepared voxels"
                if seen_sizes[number]
                else "lies outside the field or scan"
            )
            notes.append(f"{WARNING}{name} is lost: it {cause}")
        elif cut := 1 - seen_sizes[number] / sizes[number]:
            notes.append(f"{WARNING}{name} is clipped: {cut:.1%} of it lies outside the field or scan")
        elif (parts := ndimage.label(prepared[box] == number, CORNERS_TOUCH)[1]) > 1:
            notes.append(f"{name} is split into {parts} parts by resampling")
    return sorted(notes)
