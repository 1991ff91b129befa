"""Reading another detector's probability maps onto a study's T2W."""

import logging
import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.geometry import reach, upright
from cspca.data.images import read_volume
from cspca.data.layouts.common import read_json
from cspca.data.limits import MAX_VOXELS, check_bytes
from cspca.data.masks import WARNING
from cspca.data.sources import Source, image_stem
from cspca.data.volume import Volume

_RINGING = 0.25
"""How far outside [0, 1] spline interpolation may leave a voxel beside a sharp edge."""
_ROUNDING = 0.02
_LEAST_COVERAGE = 0.8
_UNREMARKABLE_COVERAGE = 0.99
_SOFTMAX_KEYS = ("probabilities", "softmax")  # nnU-Net's versions 2 and 1.
_CANCER = re.compile(r"lesion|cancer|tumou?r|pca|isup|gleason", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Map:
    """One case's probabilities, with notes on how they were read."""

    probability: np.ndarray
    """On the T2W's grid as it was stored."""
    notes: tuple[str, ...]


def find_maps(folder: Path, case_ids: list[str]) -> dict[str, list[Path]]:
    """By case id, the files that are named after it. A folder with none is refused."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    found: dict[str, list[Path]] = {case_id: [] for case_id in case_ids}
    strays: list[Path] = []
    for path in sorted(folder.iterdir()):
        if (stem := path.stem if _is_softmax(path) else image_stem(path)) and not stem.startswith("."):
            found.get(stem, strays).append(path)
    if not any(found.values()):
        example = f"; it holds {strays[0].name}" if strays else ""
        raise InputError(f"{folder}: no map is named after a case, such as {case_ids[0]}.nii.gz{example}")
    if strays:
        logger.warning("Maps that match no case are passed over: %d, such as %s", len(strays), strays[0].name)
    return found


def read_map(stem: Path, paths: list[Path], t2w: Volume, gland: Volume) -> Map:
    """`paths` are one case's files. Beside an nnU-Net `.npz`, the image is its hard mask."""
    softmax, images = list(filter(_is_softmax, paths)), [path for path in paths if not _is_softmax(path)]
    if not paths:
        raise InputError(f"{stem}.nii.gz: no such map, nor a .nii, .mha, .nrrd or .npz")
    if len(images) > 1:
        raise InputError(f"{' and '.join(map(str, images))}: more than one map for this case; keep one")
    volume = read_volume(Source(images[0])) if images else None
    notes: tuple[str, ...] = ()
    if volume is None or (softmax and _is_whole(volume.array)):
        volume = _read_softmax(softmax[0], volume, t2w)
        notes = ("map: read from the .npz",)
    elif volume.array.any() and _is_whole(volume.array):
        notes = (f"{WARNING}the map is a hard mask, which ranks no case; save the detector's probabilities",)
    _check_values(volume)
    volume = replace(volume, array=np.clip(volume.array, 0, 1).astype(np.float32, copy=False))
    probability, placing = _on_t2w(volume, t2w, gland)
    return Map(probability, notes + placing)


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or all(np.array_equal(plane, np.rint(plane)) for plane in values)


def _is_softmax(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _read_softmax(path: Path, mask: Volume | None, t2w: Volume) -> Volume:
    """It has no header. nnU-Net saves it in the array order of its `mask`, which is that of its input."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            check_bytes(sum(entry.file_size for entry in stored.zip.infolist()), 16 * MAX_VOXELS, path)
            key = next((name for name in _SOFTMAX_KEYS if name in stored), None)
            if key is None:
                raise InputError(
                    f"{path}: holds no array named {' or '.join(_SOFTMAX_KEYS)}, as nnU-Net's do"
                )
            classes = stored[key].astype(np.float32, copy=False)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: cannot be read; it may be truncated or damaged ({error})") from error
    like = mask or t2w
    if classes.shape[1:] != like.grid.shape:
        raise InputError(
            f"{path}: has the shape {classes.shape}, and not classes by {like.grid.shape} as in {like.name}. "
            "If nnU-Net version 1 cropped it, convert it to NIfTI there"
        )
    if not np.isfinite(classes).all():
        raise InputError(f"{path}: holds NaN or infinity")
    foreground = classes[0] if len(classes) == 1 else 1 - classes[0]
    if mask and mask.array.any() and np.median(foreground[mask.array > 0]) < 0.5 - _ROUNDING:
        raise InputError(f"{path}: disagrees with {mask.name}; are they from one prediction?")
    return Volume(classes[_cancer_classes(path, len(classes))].sum(axis=0), like.grid, str(path))


def _cancer_classes(path: Path, count: int) -> list[int]:
    if count <= 2:
        return [count - 1]
    described = path.with_name("dataset.json")  # nnU-Net copies it beside its predictions.
    content = read_json(described) if described.is_file() else None
    labels = content.get("labels") if isinstance(content, dict) else None
    named = labels.items() if isinstance(labels, dict) else ()
    cancers = [number for name, number in named if _CANCER.search(name) and number in range(1, count)]
    if not cancers:
        raise InputError(
            f"{path}: has {count} classes, and no dataset.json beside it names one as lesion or cancer"
        )
    return cancers


def _check_values(volume: Volume) -> None:
    values = volume.array
    low, high = float(values.min()), float(values.max())
    mostly_negative = 2 * np.count_nonzero(values < -_ROUNDING) > values.size
    if low < -_RINGING or high > 1 + _RINGING or mostly_negative:
        raise InputError(
            f"{volume.name}: its values run from {low:.3g} to {high:.3g}, but a probability lies between 0 "
            "and 1. If they are logits, apply a sigmoid or softmax first"
        )
    if 2 * np.count_nonzero(values >= 0.5) > values.size:
        raise InputError(
            f"{volume.name}: most of the scan has a probability of 0.5 or more; "
            "is it the background's channel, or was a sigmoid applied twice?"
        )


def _on_t2w(volume: Volume, t2w: Volume, gland: Volume) -> tuple[np.ndarray, tuple[str, ...]]:
    if _coincide(volume.grid, t2w.grid):
        return volume.array, ()
    own, scan = upright(volume).grid, upright(t2w).grid
    if _coincide(own, scan):
        return t2w.grid.take(volume.array, volume.grid, nearest=True), ()
    # A map of the T2W's shape that lies beside it was saved with the wrong header, or with none.
    is_shifted_copy = own.size == scan.size and np.allclose(own.spacing, scan.spacing, rtol=0.01)
    if is_shifted_copy or (volume.grid.spacing == (1, 1, 1) and not any(volume.grid.origin)):
        raise InputError(
            f"{volume.name}: its header puts it elsewhere than the T2W in {t2w.name}; "
            "save it with the T2W's origin, spacing and direction"
        )
    share = reach(volume.grid, gland.grid)[gland.array].mean()
    coverage = f"the map covers only {int(100 * share)}% of the gland"
    if share < _LEAST_COVERAGE:
        raise InputError(f"{volume.name}: by its header, {coverage}; is it another study's, or cut short?")
    is_crop = _is_box_of(own, scan)
    notes = ["map: cropped, and 0 beyond" if is_crop else "map: resampled onto the T2W's grid"]
    notes += [WARNING + coverage] * bool(share < _UNREMARKABLE_COVERAGE)
    return t2w.grid.take(volume.array, volume.grid, nearest=is_crop), tuple(notes)


def _coincide(first: Grid, second: Grid) -> bool:
    """Whether the same index means the same voxel in both, allowing for rounding in their headers."""
    gap = second.to_indices(first.corners_lps()) - second.to_indices(second.corners_lps())
    return first.size == second.size and bool(np.abs(gap).max() < 0.25)


def _is_box_of(part: Grid, whole: Grid) -> bool:
    return _coincide(part, whole.sub_grid(whole.to_indices(part.origin).round(), part.shape))
