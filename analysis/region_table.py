"""Every region of a run, with its size, position and contrast: the content of `regions.csv`."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from analysis.contrast import contrasts, ring
from analysis.decision import detections, false_positives, min_voxels
from analysis.errors import InputError
from analysis.masks import Region
from analysis.prepared import SEQUENCES, PreparedStudy
from analysis.regions import lesions, mirrored, random_control
from analysis.run import Run
from analysis.suppression import GONE, cosine_similarity, fates, unmatched

FALSE_POSITIVE_KINDS = {"model": "false_positive", "bare": "bare_false_positive"}
_COLUMNS = {
    "case_id": "str",
    "patient_id": "str",
    "label": "int",
    "region": "str",
    "number": "int",
    "shape_of": "str",
    "voxels": "int",
    "volume_mm3": "float",
    **dict.fromkeys(["x_mm", "y_mm", "z_mm", "share_in_gland", "peak_probability"], "float"),
    "ring_voxels": "int",
    **dict.fromkeys(SEQUENCES, "float"),
    "cosine_to_lesion": "float",
    "fate": "str",
    "suppressed": "Int64",
    "created": "Int64",
    "note": "str",
}


class NamedRegion(NamedTuple):
    """A region with the columns that identify it in `regions.csv`."""

    kind: str
    number: int
    region: Region
    shape_of: str = ""


def region_thresholds(run: Run, threshold: float | None = None) -> dict[str, float]:
    """By model: 0.5 by default, or its own threshold if that is lower, so no finding goes unexamined."""
    if threshold is None:
        return {model: run.outline_threshold(model) for model in run.models}
    if not 0 < threshold < 1:
        raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold}")
    if threshold < (lowest := run.header.lowest_threshold):
        raise InputError(
            f"{run.folder}: holds every detection above {lowest} only; "
            f"import the maps again with --threshold {threshold}"
        )
    return dict.fromkeys(run.models, threshold)


def run_regions(run: Run, threshold: float | None = None) -> pd.DataFrame:
    """The regions of every case whose lesions are known: those with a lesion mask, and negatives."""
    thresholds = region_thresholds(run, threshold)
    rows = [case_regions(run, case_id, run.study(case_id), thresholds) for case_id in run.scored.index]
    return region_frame(rows)


def case_regions(
    run: Run, case_id: str, study: PreparedStudy, thresholds: dict[str, float]
) -> list[dict[str, Any]]:
    """One case's rows; none for a cancer without a mask."""
    known = {"case_id": case_id} | {name: run.cases.at[case_id, name] for name in ("patient_id", "label")}
    if study.lesion is None and known["label"]:
        return []
    logits = {model: run.logits(case_id, model) for model in run.models}
    return [
        known | row for row in _rows(study, logits, thresholds, run.header.min_volume_mm3, case_seed(case_id))
    ]


def region_frame(cases: list[list[dict[str, Any]]]) -> pd.DataFrame:
    """The table of several cases' rows."""
    return pd.DataFrame([row for rows in cases for row in rows], columns=list(_COLUMNS)).astype(_COLUMNS)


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
    return false_positives(logits, lesion_voxels(study), special.logit(threshold), min_size)


def case_seed(case_id: str) -> int:
    """What places a case's controls."""
    return zlib.crc32(case_id.encode())


def lesion_voxels(study: PreparedStudy) -> np.ndarray:
    """The lesions on the prepared grid; none where there is no mask."""
    return np.zeros(study.grid.shape, dtype=bool) if study.lesion is None else study.lesion > 0


def lesions_and_mirrors(study: PreparedStudy) -> Iterator[NamedRegion]:
    """Each lesion, followed by its benign mirror if it has one."""
    truth = lesion_voxels(study)
    for number, lesion in enumerate(lesions(truth), start=1):
        yield NamedRegion("lesion", number, lesion)
        if mirror := mirrored(lesion, study.gland, truth):
            yield NamedRegion("benign", number, mirror, shape_of="lesion")


def named_regions(
    study: PreparedStudy,
    logits: dict[str, np.ndarray],
    thresholds: dict[str, float],
    min_volume_mm3: float,
    seed: int,
) -> list[NamedRegion]:
    """Lesions and their mirrors, the false positives of each model in `logits`, and controls."""
    named = list(lesions_and_mirrors(study))
    for model, log_odds in logits.items():
        found = enumerate(false_positives_in(study, log_odds, thresholds[model], min_volume_mm3), start=1)
        named += [NamedRegion(FALSE_POSITIVE_KINDS[model], number, region) for number, region in found]
    clear = _healthy(study) & np.all(
        [log_odds <= special.logit(thresholds[model]) for model, log_odds in logits.items()], axis=0
    )
    rng = np.random.default_rng(seed)
    return named + [
        NamedRegion("control", number, control, shape_of=kind)
        for kind, number, region, _ in named
        if kind in ("lesion", "false_positive") and (control := random_control(region, clear, rng))
    ]


def _healthy(study: PreparedStudy) -> np.ndarray:
    return np.logical_and(study.gland, study.inside) & ~lesion_voxels(study)


def _rows(
    study: PreparedStudy,
    logits: dict[str, np.ndarray],
    thresholds: dict[str, float],
    min_volume_mm3: float,
    seed: int,
) -> Iterator[dict[str, Any]]:
    named = named_regions(study, logits, thresholds, min_volume_mm3, seed)
    truth, healthy = lesion_voxels(study), _healthy(study)
    cancer = _measure(study, Region.of(truth), healthy) if truth.any() else {}
    models = {FALSE_POSITIVE_KINDS[model]: model for model in logits}
    changes = {}
    if "bare" in logits:
        min_size = min_voxels(study.grid.voxel_mm3, min_volume_mm3)
        changes = _changes(
            named, detections(logits["model"], special.logit(thresholds["model"]), min_size), truth.shape
        )
    for kind, number, region, shape_of in named:
        peak = special.expit(float(region.values(logits[models.get(kind, "model")]).max()))
        row = {"region": kind, "number": number, "shape_of": shape_of, "peak_probability": peak, "fate": ""}
        row |= _measure(study, region, healthy) | changes.get((kind, number), {})
        if kind in models:
            vectors = ([contrasts_of.get(name) for name in study.signal] for contrasts_of in (row, cancer))
            row["cosine_to_lesion"] = float(cosine_similarity(*(np.array(v, dtype=float) for v in vectors)))
        yield row


def _changes(
    named: list[NamedRegion], refined_detections: list[Region], shape: tuple[int, ...]
) -> dict[tuple[str, int], dict[str, Any]]:
    """By kind and number, what the head did to each false positive."""
    kinds = FALSE_POSITIVE_KINDS["bare"], FALSE_POSITIVE_KINDS["model"]
    bare, refined = ([entry.region for entry in named if entry.kind == kind] for kind in kinds)
    old = zip(fates(bare, refined_detections, shape), unmatched(bare, refined, shape), strict=True)
    rows: tuple[list[dict[str, Any]], ...] = (
        [{"fate": fate, "suppressed": int(alone)} for fate, alone in old],
        [{"created": int(past == GONE)} for past in fates(refined, bare, shape)],
    )
    return {
        (kind, number): row
        for kind, kind_rows in zip(kinds, rows, strict=True)
        for number, row in enumerate(kind_rows, start=1)
    }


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
