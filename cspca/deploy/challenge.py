"""The folders of the PI-CAI challenge on Grand Challenge: one study in, a map and a likelihood out."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from analysis.errors import InputError, WriteError
from analysis.files import write_json, write_text, written_whole
from analysis.picai import extract_candidates
from analysis.run_writer import DEMO_MARK

if TYPE_CHECKING:
    from cspca.api import Result

DETECTION_MAP = "images/cspca-detection-map/cspca_detection_map.mha"
LIKELIHOOD = "cspca-case-level-likelihood.json"
_FOLDERS = {"t2w": "transverse-t2", "hbv": "transverse-hbv", "adc": "transverse-adc"}


def find_images(folder: Path) -> dict[str, Path]:
    """By sequence."""
    images = {}
    for sequence, name in _FOLDERS.items():
        place = folder / "images" / f"{name}-prostate-mri"
        found = [path for path in place.glob("*.[mM][hH][aA]") if not path.name.startswith(".")]
        if len(found) != 1:
            raise InputError(f"{place}: must hold one .mha file, and holds {len(found)}")
        images[sequence] = found[0]
    return images


def refuse_earlier_result(folder: Path) -> None:
    """It would be lost, or else be taken for this study's if this one fails."""
    if (folder / LIKELIHOOD).exists():
        raise InputError(f"{folder}: holds a result already; give an empty folder")


def likelihood(score: float) -> float:
    """Log-odds, put between 0 and 1 in the same order. As probabilities, all above 37 would be 1."""
    return 0.5 + math.atan(score) / math.pi


def write_result(result: "Result", folder: Path) -> None:
    """The map holds the candidates that our own evaluation scores, whatever the threshold."""
    verdict = result.verdict
    detection = verdict.study.scan_grid.image(extract_candidates(verdict.probability))
    if result.demo_weights:
        detection.SetMetaData("Caution", DEMO_MARK)
        write_text(folder / "DEMO.txt", f"{DEMO_MARK}\n")  # The likelihood's file has no room for a mark.
    with written_whole(folder / DETECTION_MAP) as scratch:
        try:
            sitk.WriteImage(detection, str(scratch), useCompression=True)
        except RuntimeError as error:
            raise WriteError(None, "cannot be written", str(folder / DETECTION_MAP)) from error
    write_json(folder / LIKELIHOOD, likelihood(result.score))
