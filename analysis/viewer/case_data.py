"""What the viewer shows of one case. It is a script, as a page may load no other data from a file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from analysis.files import write_text
from analysis.findings import describe_finding, scan_slice, widest_point
from analysis.grid import Grid
from analysis.masks import Region, bounding_box, numbered
from analysis.pictures import prepared_pictures
from analysis.privacy import without_paths
from analysis.regions import lesions
from analysis.run_folder import VIEWER_DATA
from analysis.verdict import Verdict
from analysis.viewer.outlines import outlines


def write_case_data(folder: Path, verdict: Verdict, bare: Verdict | None = None) -> None:
    """`bare` is the backbone's verdict, in a refined run."""
    study = verdict.study
    pictures = study.pictures or prepared_pictures(study)
    view = Grid.from_dict(pictures["grid"])
    middles = [(index, *np.floor_divide(view.shape[1:], 2)) for index in range(view.shape[0])]
    findings = zip(verdict.regions, verdict.findings, strict=True)
    data = {
        "sequences": pictures["sequences"],
        "resampled_mm": pictures.get("resampled_mm"),
        "size_mm": np.multiply(view.size, view.spacing)[:2].tolist(),
        "slice_numbers": [scan_slice(point, view, study.scan_grid) for point in np.array(middles)],
        "notes": list(map(without_paths, study.notes)),
        "gland": _placed(Region.of(study.gland), study.grid, view),
        "field": _field(study.inside, study.grid, view),
        "findings": [facts | _placed(region, study.grid, view) for region, facts in findings],
        "bare": None if bare is None else _bare_findings(bare, verdict, view),
        "lesions": _lesions(verdict, view),
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    write_text(folder / VIEWER_DATA, f"document.currentScript.caseData = {text};\n")


def _placed(region: Region, grid: Grid, view: Grid) -> dict[str, Any]:
    """Its outlines, the slice on which it is widest, and its box as left, top, right and bottom."""
    widest = view.to_indices(grid.to_lps(widest_point(region)))[0]
    edges = _box_in_view(region.box, grid, view)
    return {
        "outlines": outlines(region, grid, view),
        "widest": int(np.clip(round(widest), 0, view.shape[0] - 1)),
        "box_mm": ((edges[:, 1:] + 0.5) * view.voxel_mm[1:])[:, ::-1].round(1).ravel().tolist(),
    }


def _box_in_view(box: tuple[slice, ...], grid: Grid, view: Grid) -> np.ndarray:
    edges = np.transpose([(side.start, side.stop) for side in box]) - 0.5
    return view.to_indices(grid.to_lps(edges))


def _field(inside: np.ndarray, grid: Grid, view: Grid) -> dict[str, Any]:
    """The box that the model looked at."""
    edges = _box_in_view(bounding_box(inside), grid, view)
    (top, left), (bottom, right) = ((edges[:, 1:] + 0.5) * view.voxel_mm[1:]).round(1)
    slices = (index for index in range(view.shape[0]) if edges[0, 0] <= index <= edges[1, 0])
    return {"outlines": dict.fromkeys(slices, f"M{left} {top}H{right}V{bottom}H{left}Z")}


def _bare_findings(bare: Verdict, refined: Verdict, view: Grid) -> list[dict[str, Any]]:
    numbers = numbered(refined.regions, refined.study.grid.shape)
    return [
        describe_finding(region, bare.log_odds, bare.study)
        | _placed(region, bare.study.grid, view)
        | {"meets": _numbers_met(region, numbers)}
        for region in bare.regions
    ]


def _lesions(verdict: Verdict, view: Grid) -> list[dict[str, Any]]:
    """Those of the reference mask, as it was drawn on the scan."""
    study, mask = verdict.study, verdict.study.scan_lesion()
    described = []
    for lesion in () if mask is None else lesions(mask):
        drawn_on = study.scan_grid.cropped(lesion.box)
        shown, seen = (
            Region.of(grid.take(lesion.mask, drawn_on, nearest=True)) for grid in (view, study.grid)
        )
        if shown.size:
            facts = {
                "volume_mm3": lesion.size * view.voxel_mm3,
                "meets": _numbers_met(lesion, verdict.numbers),
            }
            if seen.size:  # The field may cut a lesion, so its size is not taken from there.
                terms = describe_finding(seen, verdict.log_odds, study)
                facts |= {name: terms[name] for name in ("side", "level", "probability", "adc_mean")}
            described.append(facts | _placed(shown, view, view))
    return described


def _numbers_met(region: Region, numbers: np.ndarray) -> list[int]:
    return np.setdiff1d(region.values(numbers), 0).tolist()
