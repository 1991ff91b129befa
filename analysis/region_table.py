"""Every region of a study or a run, with its size, position and contrast: the content of `regions.csv`."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from analysis.contrast import contrasts, ring
from analysis.decision import MIN_VOLUME_MM3, OUTLINE_THRESHOLD, false_positives, min_voxels
from analysis.errors import InputError
from analysis.masks import Region
from analysis.prepared import SEQUENCES, PreparedStudy
from analysis.regions import lesions, mirrored, random_control
from analysis.run import Run
from analysis.suppression import cosine_similarity, unmatched

FALSE_POSITIVE_KINDS = {"model": "false_positive", "bare": "bare_false_positive"}
_COLUMNS = {
    "region": "str",
    "number": "int",
    "shape_of": "str",
    "voxels": "int",
    "volume_mm3": "float",
    **dict.fromkeys(["x_mm", "y_mm", "z_mm", "share_in_gland", "peak_probability"], "float"),
    "ring_voxels": "int",
    **dict.fromkeys(SEQUENCES, "float"),
    "cosine_to_lesion": "float",
    "suppressed": "Int64",
    "created": "Int64",
    "note": "str",
}


def region_threshold(run: Run, threshold: float | None = None) -> float:
    """0.5 by default, or the run's own threshold if that is lower, so that no finding goes unexamined."""
    if threshold is None:
        return run.outline_threshold
    if not 0 < threshold < 1:
        raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold}")
    if threshold < (lowest := run.header.get("lowest_threshold", 0)):
        raise InputError(
            f"{run.folder}: holds every detection above {lowest} only; "
            f"import the maps again with --threshold {threshold}"
        )
    return threshold


def run_regions(run: Run, threshold: float | None = None) -> pd.DataFrame:
    """The regions of every case whose lesions are known: those with a lesion mask, and negatives."""
    threshold = region_threshold(run, threshold)
    rows = []
    for case_id, case in run.scored.to_dict("index").items():
        study = run.study(str(case_id))
        if study.lesion is None and case["label"]:
            continue
        logits = {model: run.logits(str(case_id), model) for model in run.models}
        known = {"case_id": case_id, "patient_id": case["patient_id"], "label": case["label"]}
        seed = zlib.crc32(str(case_id).encode())
        rows += [known | row for row in _rows(study, logits, threshold, run.header["min_volume_mm3"], seed)]
    return _table(rows, {"case_id": "str", "patient_id": "str", "label": "int"} | _COLUMNS)


def study_regions(
    study: PreparedStudy,
    logits: np.ndarray,
    threshold: float = OUTLINE_THRESHOLD,
    *,
    min_volume_mm3: float = MIN_VOLUME_MM3,
    seed: int = 0,
) -> pd.DataFrame:
    """The regions of one study. Without a lesion mask it is taken to have no lesion."""
    return _table(list(_rows(study, {"model": logits}, threshold, min_volume_mm3, seed)), _COLUMNS)


def case_contrasts(regions: pd.DataFrame) -> pd.DataFrame:
    """One row for each case and kind of region, with the mean of its regions' defined ratios."""
    groups = regions.groupby(["case_id", "patient_id", "label", "region"])
    means = {name: (name, "mean") for name in SEQUENCES}
    return groups.agg(regions=("voxels", "size"), volume_mm3=("volume_mm3", "sum"), **means).reset_index()


def false_positives_in(
    study: PreparedStudy, logits: np.ndarray, threshold: float, min_volume_mm3: float
) -> list[Region]:
    """A study's false positives, in the order in which the table numbers them."""
    min_size = min_voxels(study.grid.voxel_mm3, min_volume_mm3)
    return false_positives(logits, _truth(study), special.logit(threshold), min_size)


def _truth(study: PreparedStudy) -> np.ndarray:
    return np.zeros(study.grid.shape, dtype=bool) if study.lesion is None else study.lesion > 0


def _table(rows: list[dict[str, Any]], types: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(types)).astype(types)


def _rows(
    study: PreparedStudy, logits: dict[str, np.ndarray], threshold: float, min_volume_mm3: float, seed: int
) -> Iterator[dict[str, Any]]:
    truth = _truth(study)
    healthy = np.logical_and(study.gland, study.inside) & ~truth
    found = {
        model: false_positives_in(study, each, threshold, min_volume_mm3) for model, each in logits.items()
    }
    outlined = lesions(truth)

    def row(
        kind: str, number: int, region: Region, model: str = "model", shape_of: str = ""
    ) -> dict[str, Any]:
        peak = special.expit(float(region.values(logits[model]).max()))
        named = {"region": kind, "number": number, "shape_of": shape_of, "peak_probability": peak}
        return named | _measure(study, region, healthy)

    for number, lesion in enumerate(outlined, start=1):
        yield row("lesion", number, lesion)
        if mirror := mirrored(lesion, study.gland, truth):
            yield row("benign", number, mirror, shape_of="lesion")

    cancer = _measure(study, Region.of(truth), healthy) if outlined else {}
    for model, regions in found.items():
        other, change = ("model", "suppressed") if model == "bare" else ("bare", "created")
        alone = unmatched(regions, found.get(other, []), truth.shape)
        for number, region in enumerate(regions, start=1):
            entry = row(FALSE_POSITIVE_KINDS[model], number, region, model)
            vectors = ([each.get(name) for name in study.signal] for each in (entry, cancer))
            entry["cosine_to_lesion"] = float(cosine_similarity(*(np.array(v, dtype=float) for v in vectors)))
            entry[change] = int(alone[number - 1]) if other in found else None
            yield entry

    clear = healthy & (np.maximum.reduce(list(logits.values())) <= special.logit(threshold))
    rng = np.random.default_rng(seed)
    for kind, regions in {"lesion": outlined, "false_positive": found["model"]}.items():
        for number, region in enumerate(regions, start=1):
            if control := random_control(region, clear, rng):
                yield row("control", number, control, shape_of=kind)


def _measure(study: PreparedStudy, region: Region, healthy: np.ndarray) -> dict[str, Any]:
    around, scanned = ring(region, healthy, study.grid.voxel_mm), region.within(study.inside)
    position = study.grid.to_lps(region.indices.mean(axis=0)).round(2)
    note = "outside the scanned area" if not scanned.size else "" if around.size else "empty ring"
    return {
        "voxels": region.size,
        "volume_mm3": region.size * study.grid.voxel_mm3,
        **dict(zip(("x_mm", "y_mm", "z_mm"), position, strict=True)),
        "share_in_gland": region.within(study.gland).size / region.size,
        "ring_voxels": around.size,
        **contrasts(study.signal, scanned, around),
        "note": note,
    }
