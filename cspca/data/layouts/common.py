"""What several layouts share."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from cspca.data.sources import Source, image_stem
from cspca.data.tables import read_text

PICAI_ID = re.compile(r"(?P<patient>\d{5})_\d{7}")


def images_by_stem(files: Iterable[Path]) -> dict[str, Source]:
    """The images among `files`, by name without suffixes. Two of one name are refused."""
    images: dict[str, Source] = {}
    for file in files:
        if stem := image_stem(file):
            if stem in images:
                raise InputError(f"{file}: {images[stem]} has the same name; keep one of them")
            images[stem] = Source(file)
    return images


def read_json(path: Path) -> Any:
    """The file's content, or an `InputError` that names the file."""
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error})") from error


def read_folds(path: Path) -> dict[str, int]:
    """The fold in which each case is validated, from nnU-Net's list of `{"train": ..., "val": ...}`."""
    folds: dict[str, int] = {}
    try:
        for fold, split in enumerate(read_json(path)):
            for case_id in split["val"]:
                if folds.setdefault(case_id, fold) != fold:
                    raise InputError(f"{path}: {case_id} is validated in folds {folds[case_id]} and {fold}")
    except (KeyError, TypeError) as error:
        raise InputError(f'{path}: expected a list of folds, each with its case ids under "val"') from error
    return folds
