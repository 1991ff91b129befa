"""A prepared study: the sequences and masks of one scan on one grid, in the scanner's own signal."""

import json
import zipfile
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.files import written_whole
from analysis.grid import Grid

FORMAT_VERSION = 1
SEQUENCES = ("t2w", "hbv", "adc")
PHANTOM_MARK = "cspca phantom"
"""What a phantom's NIfTI `descrip` field starts with."""


@dataclass(frozen=True)
class ModelInput:
    """The whole scan as an adopted model takes it: scaled, on its own grid, with its channels first."""

    array: np.ndarray
    grid: Grid
    span: tuple[tuple[int, int], ...]
    """For each axis, where the scan starts and stops. It may be cut short, or padded."""
    stepwise_axis: int = -1
    """The axis along which the model's answer is not interpolated, if any."""

    @property
    def scanned(self) -> Grid:
        """The part of `grid` that is no padding."""
        starts, stops = np.clip(np.transpose(self.span), 0, self.grid.shape)
        return self.grid.sub_grid(starts, stops - starts)


@dataclass(frozen=True)
class PreparedStudy:
    """Array axes run towards the head, the back and the patient's left, in the T2W's own oblique plane."""

    grid: Grid
    scan_grid: Grid
    """The T2W as it was stored. Results are written on it."""
    signal: dict[str, np.ndarray]
    """float32 by sequence name, with ADC in 1e-6 mm2/s."""
    inside: np.ndarray
    """True where every sequence has signal. The rest is padding."""
    gland: np.ndarray
    lesion: np.ndarray | None
    """uint8 with the mask's own values; `None` when the study has no lesion mask."""
    scan_lesion_voxels: np.ndarray | None
    """The uncropped lesion mask, as flat indices into `scan_grid`."""
    phantom: bool = False
    notes: tuple[str, ...] = ()
    """What preparation chose, converted or cut off, in plain words."""
    model_input: ModelInput | None = None
    pictures: dict[str, Any] | None = field(default=None, repr=False)
    """The scans around the field at their own resolution, for people: see `analysis.pictures`."""
    mask_ml: float | None = None
    """The volume of the gland's own mask, which a coarse grid would round."""

    @property
    def gland_ml(self) -> float:
        return round(self.mask_ml or np.count_nonzero(self.gland) * self.grid.voxel_mm3 / 1000, 1)

    @cached_property
    def gland_distance_mm(self) -> np.ndarray:
        """Each voxel's distance from the nearest voxel of the gland."""
        signed = sitk.SignedMaurerDistanceMap(
            self.grid.image(self.gland), squaredDistance=False, useImageSpacing=True
        )
        return np.maximum(sitk.GetArrayFromImage(signed), 0)

    def scan_lesion(self) -> np.ndarray | None:
        """The uncropped lesion mask on `scan_grid`."""
        if self.scan_lesion_voxels is None:
            return None
        mask = np.zeros(self.scan_grid.shape, dtype=bool)
        mask.flat[self.scan_lesion_voxels] = True
        return mask

    def save(self, path: Path) -> None:
        given = self.model_input
        header = {
            "format_version": FORMAT_VERSION,
            "grid": asdict(self.grid),
            "scan_grid": asdict(self.scan_grid),
            "phantom": self.phantom,
            "notes": self.notes,
            "pictures": self.pictures,
            "mask_ml": self.mask_ml,
            "model_input": given and [asdict(given.grid), given.span, given.stepwise_axis],
        }
        arrays = {
            **self.signal,
            "inside": self.inside,
            "gland": self.gland,
            "lesion": self.lesion,
            "scan_lesion_voxels": self.scan_lesion_voxels,
            "model_input": given.array if given else None,
            "header": np.frombuffer(json.dumps(header).encode(), dtype=np.uint8),
        }
        with written_whole(path) as scratch:
            np.savez(scratch, allow_pickle=False, **{k: v for k, v in arrays.items() if v is not None})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as stored:
                arrays = dict(stored)
            header = json.loads(arrays["header"].tobytes())
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot read this prepared study ({error})") from error
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path}: written by a newer release of cspca; upgrade to read it")
        model_input = None
        if header.get("model_input"):
            grid, span, axis = header["model_input"]
            model_input = ModelInput(
                arrays["model_input"], Grid.from_dict(grid), tuple(map(tuple, span)), axis
            )
        return cls(
            grid=Grid.from_dict(header["grid"]),
            scan_grid=Grid.from_dict(header["scan_grid"]),
            signal={name: arrays[name] for name in SEQUENCES if name in arrays},
            inside=arrays["inside"],
            gland=arrays["gland"],
            lesion=arrays.get("lesion"),
            scan_lesion_voxels=arrays.get("scan_lesion_voxels"),
            phantom=header["phantom"],
            notes=tuple(header["notes"]),
            model_input=model_input,
            pictures=header.get("pictures"),
            mask_ml=header.get("mask_ml"),
        )
