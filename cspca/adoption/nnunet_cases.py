"""The training cases of an nnU-Net: their scans, and which of them each fold learned from."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from analysis.errors import InputError
from cspca.adoption.patients import read_splits
from cspca.data.layouts.common import read_json
from cspca.data.sources import image_stem

logger = logging.getLogger(__name__)


def training_images(folder: Path, channel: int) -> dict[str, Path]:
    """By case id, that channel's file in the raw dataset, if there is one on this machine."""
    ending = f"_{channel:04}"
    files = (file for raw in _dataset_folders(folder, "raw")[::-1] for file in raw.glob("imagesTr/[!.]*"))
    stems = ((image_stem(file) or "", file) for file in files)
    return {stem.removesuffix(ending): file for stem, file in stems if stem.endswith(ending)}


def trained_on(
    folder: Path, folds: Mapping[Path, int | None], known: set[str], count: int, splits: Path | None
) -> list[list[str]]:
    """For each fold's folder, by the splits. Failing those, validation outputs may name all `count` cases."""
    validated = {place.name: _validated(place) for place in folder.glob("fold_*")}
    numbers = list(folds.values())
    left_out = [set() if fold is None else validated.get(place.name, set()) for place, fold in folds.items()]
    places = (place / "splits_final.json" for place in (folder, *_dataset_folders(folder, "preprocessed")))
    for file in [splits] if splits else filter(Path.is_file, places):
        try:
            _check_splits(file, numbers, left_out)
            return read_splits(file, numbers)
        except InputError as error:
            if splits:
                raise
            logger.warning("%s. It is passed over.", error)
    everyone = known.union(*validated.values())
    if len(everyone) < count:
        return []
    return [sorted(everyone - cases) for cases in left_out]


def _check_splits(file: Path, folds: list[int | None], validated: list[set[str]]) -> None:
    """Splits are easily rewritten after a training, but what it validated stays."""
    for fold, listed, cases in zip(folds, read_splits(file, folds, "val"), validated, strict=True):
        if strays := cases.difference(listed):
            raise InputError(f"{file}: is of another training, since fold {fold} validated {min(strays)}")


def _validated(fold: Path) -> set[str]:
    """A model that nnU-Net has packed into a zip keeps only the summary."""
    files = list(fold.glob("validation/[!.]*"))
    if (summary := fold / "validation/summary.json").is_file():
        scored = read_json(summary).get("metric_per_case", ())
        files += [Path(PureWindowsPath(case["prediction_file"]).name) for case in scored]
    return {stem for file in files if (stem := image_stem(file))}


def _dataset_folders(folder: Path, kind: str) -> list[Path]:
    """Where the environment says, and beside the results. A namesake of another dataset does not count."""
    name, own = read_json(folder / "plans.json")["dataset_name"], read_json(folder / "dataset.json")
    beside = [
        root / f"{prefix}{kind}" for root in folder.resolve().parents[2:3] for prefix in ("nnUNet_", "")
    ]
    files = [Path(root, name, "dataset.json") for root in (os.environ.get(f"nnUNet_{kind}"), *beside) if root]
    return [file.parent for file in files if file.is_file() and read_json(file) == own]
