"""Time the analysis jobs beside the usual way of doing each, after checking that both give the same answer.

Run with `python -m benchmarks.analysis_speed`.
"""

import argparse
import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

from analysis import picai
from analysis.bootstrap import RESAMPLES, bootstrap_mean
from analysis.comparison import compare_models
from analysis.contrast import contrasts, ring
from analysis.decision import critical_threshold, false_positives
from analysis.grid import Grid
from analysis.prepared import SEQUENCES
from benchmarks.harness import compare, print_table

with contextlib.redirect_stdout(io.StringIO()):
    from picai_eval.eval import evaluate_case
    from report_guided_annotation import extract_lesion_candidates

FIELD = (32, 128, 128)
VOXEL_MM = (3.0, 0.5, 0.5)
CASES = 300


@dataclass(frozen=True)
class Job:
    name: str
    baseline: Callable[[], Any]
    ours: Callable[[], Any]
    tolerance: float = 1e-6


def probability_map(blobs: int) -> np.ndarray:
    """Separate smooth peaks about 8 mm across, on a faint noisy background."""
    rng = np.random.default_rng(0)
    places = rng.permutation(np.mgrid[6:28:7, 19:110:30, 19:110:30].reshape(3, -1).T)[:blobs]
    points = np.zeros(FIELD)
    points[tuple(places.T)] = rng.uniform(0.8, 1, blobs)
    smooth = ndimage.gaussian_filter(points, (1.2, 7, 7))
    return (0.98 * smooth / smooth.max() + rng.uniform(0, 0.002, FIELD)).astype(np.float32)


def contrast_job() -> Job:
    probability, rng = probability_map(30), np.random.default_rng(0)
    signals = {name: rng.uniform(100, 900, FIELD).astype(np.float32) for name in SEQUENCES}
    gland, lesion = np.ones(FIELD, dtype=bool), np.zeros(FIELD, dtype=bool)

    def baseline() -> list[list[float]]:
        labels, count = ndimage.label(probability > 0.5)
        ratios = []
        for number in range(1, count + 1):
            region = labels == number
            around = (ndimage.distance_transform_edt(~region, sampling=VOXEL_MM) <= 5) & ~region & gland
            ratios.append([signal[region].mean() / signal[around].mean() - 1 for signal in signals.values()])
        return ratios

    def ours() -> list[list[float | None]]:
        regions = false_positives(probability, lesion, 0.5, 10)
        return [
            list(contrasts(signals, region, ring(region, gland, VOXEL_MM)).values()) for region in regions
        ]

    return Job(f"Regions, rings and contrasts ({len(ours())} regions)", baseline, ours)


def curve_job() -> Job:
    probability, thresholds = probability_map(10), np.arange(1, 100) / 100

    def flagged(threshold: float) -> bool:
        labels, _ = ndimage.label(above := probability > threshold)
        return bool((np.bincount(labels[above]) >= 10).any())

    return Job(
        "Operating curve, one case (99 thresholds)",
        lambda: [flagged(threshold) for threshold in thresholds],
        lambda: critical_threshold(probability, 10) > thresholds,
    )


def picai_job() -> Job:
    identity = tuple(np.eye(3).ravel())
    field = Grid(FIELD[::-1], VOXEL_MM[::-1], (64.0, 64.0, -15.0), identity)
    scan = Grid((384, 384, 21), VOXEL_MM[::-1], (0.0, 0.0, 0.0), identity)
    probability = scan.take(probability_map(3), field)
    lesion = np.roll(probability, 3, axis=2) > 0.7
    return Job(
        "PI-CAI metrics, one 384x384x21 case",
        lambda: evaluate_case(extract_lesion_candidates(probability, picai.EXTRACTION)[0], lesion)[0],
        lambda: picai.match_lesions(probability, lesion).rows,
        tolerance=0,
    )


def resampled_interval(statistic: Callable[[np.ndarray], float]) -> np.ndarray:
    rng = np.random.default_rng(1)
    return np.percentile([statistic(rng.integers(CASES, size=CASES)) for _ in range(RESAMPLES)], [2.5, 97.5])


def fixed_bootstrap_job() -> Job:
    differences = np.random.default_rng(0).choice([-1, 0, 1], CASES, p=[0.05, 0.8, 0.15])

    def ours() -> tuple[float, float]:
        estimate = bootstrap_mean(differences, np.arange(CASES))
        return estimate.low, estimate.high

    name = "Bootstrap of 300 cases, thresholds fixed"
    return Job(name, lambda: resampled_interval(lambda rows: differences[rows].mean()), ours, 0.01)


def matched_bootstrap_job() -> Job:
    rng = np.random.default_rng(0)
    labels = (np.arange(CASES) < 87).astype(int)
    first = rng.normal(size=CASES) + 1.5 * labels
    second = first + rng.normal(0, 0.5, CASES) + 0.5 * labels

    def specificity(scores: np.ndarray, positive: np.ndarray) -> float:
        cut = np.sort(scores[positive])[-int(np.ceil(0.94 * positive.sum()))]
        return (scores[~positive] < cut).mean()

    def gain(rows: np.ndarray) -> float:
        positive = labels[rows] == 1
        return specificity(second[rows], positive) - specificity(first[rows], positive)

    def ours() -> tuple[float, float]:
        estimate = compare_models(first, second, labels, np.arange(CASES)).gain
        return estimate.low, estimate.high

    return Job(
        "Bootstrap of 300 cases, thresholds picked afresh", lambda: resampled_interval(gain), ours, 0.02
    )


def side(build: Callable[[], Job], name: str) -> Callable[[], Any]:
    return getattr(build(), name)


def rows(repeats: int) -> Iterator[list[str]]:
    for build in (contrast_job, curve_job, picai_job, fixed_bootstrap_job, matched_bootstrap_job):
        job = build()
        theirs, ours = compare(
            partial(side, build, "baseline"), partial(side, build, "ours"), repeats=repeats
        )
        result, expected = (np.array(timing.result, dtype=float) for timing in (ours, theirs))
        np.testing.assert_allclose(result, expected, rtol=0, atol=job.tolerance, err_msg=job.name)
        yield [
            job.name,
            *(f"{1000 * timing.seconds:.1f}" for timing in (theirs, ours)),
            f"{theirs.seconds / ours.seconds:.0f}x",
            *(f"{timing.peak_mb:.0f}" for timing in (theirs, ours)),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    columns = ["Job", "Baseline (ms)", "cspca (ms)", "Speed-up", "Baseline's peak (MB)", "cspca's peak (MB)"]
    print_table(f"Analysis, medians of {repeats}", columns, rows(repeats))


if __name__ == "__main__":
    main()
