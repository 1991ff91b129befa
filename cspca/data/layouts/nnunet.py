"""An nnU-Net raw dataset, of version 1 or 2. The channels' order comes from its dataset.json."""

import os
import re
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.layouts.common import PICAI_ID, images_by_stem, read_folds, read_json
from cspca.data.manifest import Case

# ADC goes first, for "DWI_ADC".
_CHANNEL_NAMES = {"adc": r"adc", "t2w": r"t2", "hbv": r"hbv|dwi|high.?b|^b.?\d{4}$"}
_ANATOMY = re.compile(r"prostate|gland|zone|peripheral|transition|central|\b(pz|tz|cg|cz|wg)\b|ignore")
_CANCER = re.compile(r"lesion|cancer|tumou?r|pca|isup|gleason")


def find_cases(source: Path, files: list[Path]) -> list[Case] | None:
    found = [file for file in files if file.name == "dataset.json" and any(file.parent.glob("imagesT[rs]"))]
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"{source}: holds several nnU-Net datasets; name the folder of one: {found[0].parent}"
        )
    folder, description = found[0].parent, read_json(found[0])
    channels = _channels(description, found[0])
    _check_labels(description, found[0])
    images = images_by_stem(folder.glob("imagesT[rs]/[!.]*"))
    lesions = images_by_stem(folder.glob("labelsT[rs]/[!.]*"))
    folds = read_folds(splits) if (splits := _splits_file(folder)) else {}
    cases = []
    for case_id in sorted({stem[:-5] for stem in images if re.fullmatch(r".+_\d{4}", stem)}):
        t2w, hbv, adc = (images.get(f"{case_id}_{channels[name]:04}") for name in SEQUENCES)
        patient_id = picai["patient"] if (picai := PICAI_ID.fullmatch(case_id)) else case_id
        lesion, fold = lesions.get(case_id), folds.get(case_id)
        cases.append(Case(case_id, t2w, hbv, adc, lesion=lesion, patient_id=patient_id, fold=fold))
    return cases


def _splits_file(raw: Path) -> Path | None:
    """Version 2 keeps it with the preprocessed dataset, whose place only the environment is sure to know."""
    roots = [os.environ.get("nnUNet_preprocessed"), raw.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
    places = [raw / "splits_final.json", raw / "splits.json"]
    places += [Path(root, raw.name, "splits_final.json") for root in roots if root]
    return next(filter(Path.is_file, places), None)


def sequence_named(channel: str, beside_others: bool = True) -> str:
    """The sequence that a channel's name means, or an empty text."""
    name = channel.strip().lower()
    if name == "ct" and beside_others:  # What picai_prep calls ADC, so that nnU-Net keeps its scale.
        return "adc"
    return next((sequence for sequence, words in _CHANNEL_NAMES.items() if re.search(words, name)), "")


def _channels(description: Any, path: Path) -> dict[str, int]:
    try:
        listed = description.get("channel_names") or description["modality"]
        sequences = {int(number): sequence_named(name) for number, name in listed.items()}
    except (AttributeError, KeyError, ValueError) as error:
        raise InputError(f'{path}: needs "channel_names" or "modality", such as {{"0": "T2W"}}') from error
    channels = {}
    for sequence in _CHANNEL_NAMES:
        numbers = [number for number, meant in sequences.items() if meant == sequence]
        if len(numbers) != 1:
            raise InputError(
                f"{path}: cannot tell which channel of {listed} is {sequence}; name them T2W, HBV and ADC"
            )
        channels[sequence] = numbers[0]
    return channels


def _check_labels(description: dict[str, Any], path: Path) -> None:
    """Every value above 0 is read as lesion, which would turn a zone into a cancer."""
    labels = description.get("labels")
    for entry in labels.items() if isinstance(labels, dict) else ():
        words = re.sub(
            r"[\W_]+", " ", str(entry).lower()
        )  # Version 1 has names as values, version 2 as keys.
        if _ANATOMY.search(words) and not _CANCER.search(words):
            raise InputError(
                f"{path}: the label {entry} is not a lesion; write a manifest that names lesion masks"
            )
