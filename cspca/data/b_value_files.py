"""The .bval and .bvec files that dcm2niix writes beside a 4D NIfTI."""

import math
from pathlib import Path

import numpy as np

from analysis.errors import InputError
from cspca.data.diffusion import direction_of
from cspca.data.tables import read_text


def read_gradients(bval: Path) -> tuple[list[float], list[tuple[float, ...] | None]]:
    """Each volume's b-value, and its direction if it has one and there is a .bvec."""
    b_values = [b for row in _rows(bval) for b in row]
    if not b_values or not all(0 <= b < math.inf for b in b_values):
        raise InputError(f"{bval}: needs one b-value of 0 or more for each volume")
    bvec = bval.with_suffix(".bvec")
    if len(b_values) == 1 or not bvec.is_file():
        return b_values, [None] * len(b_values)
    rows = _rows(bvec)
    lengths = [len(row) for row in rows]
    if lengths == [len(b_values)] * 3:
        rows = np.transpose(rows).tolist()
    elif lengths != [3] * len(b_values):
        raise InputError(
            f"{bvec}: needs three numbers for each of the {len(b_values)} b-values in {bval.name}"
        )
    return b_values, [direction_of(row) if b else None for b, row in zip(b_values, rows, strict=True)]


def _rows(path: Path) -> list[list[float]]:
    lines = read_text(path).replace(",", " ").splitlines()
    try:
        return [[float(word) for word in line.split()] for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path}: holds something other than numbers ({error})") from error
