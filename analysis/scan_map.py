"""A model's maps on the scan's own grid, made so that they give the same result when scored there."""

import heapq

import numpy as np
from scipy import special

from analysis.decision import critical_threshold, detections, min_voxels
from analysis.grid import Grid
from analysis.masks import CORNERS_TOUCH, Region, bounding_box, components, numbered

_NEIGHBOURS = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])


def probability_on_scan(
    logits: np.ndarray, score: float, grid: Grid, scan_grid: Grid, min_volume_mm3: float
) -> np.ndarray:
    """Interpolation blunts a small peak, and can join two. The few voxels that decide are set right."""
    probability = scan_grid.take(special.expit(logits), grid)
    box = scan_grid.box_around(grid)
    part, min_size = probability[box], min_voxels(scan_grid.voxel_mm3, min_volume_mm3)
    level = _rounded_up(special.expit(score))
    for region in detections(part, level, min_size):
        # Fewer voxels than a finding needs may stay above the score, so the peak is kept.
        values = region.values(part)
        values[np.argsort(-values, kind="stable")[min_size - 1 :]] = level
        part[region.box][region.mask] = values
    if critical_threshold(part, min_size) < level:
        deciding = components(logits >= np.float32(score), min_voxels(grid.voxel_mm3, min_volume_mm3))
        if deciding:
            places = scan_grid.cropped(box).to_indices(grid.to_lps(deciding[0].indices))
            places = np.clip(places.round().astype(int), 0, np.subtract(part.shape, 1))
            voxels = _grown(part, tuple(places[part[tuple(places.T)].argmax()].tolist()), min_size)
            part[voxels] = np.maximum(part[voxels], level)
    return probability


def numbers_on_scan(regions: list[Region], logits: np.ndarray, grid: Grid, scan_grid: Grid) -> np.ndarray:
    """Each region's place in the list, counted from 1."""
    numbers = np.zeros(scan_grid.shape, dtype=np.uint16)
    box = scan_grid.box_around(grid)
    part, target = numbers[box], scan_grid.cropped(box)
    part[:] = target.take(numbered(regions, grid.shape), grid, nearest=True)
    for number, region in enumerate(regions, start=1):
        # A small region can fall between a coarser scan's voxel centres, so its peak claims a voxel.
        position = grid.to_lps(region.indices[region.values(logits).argmax()])
        voxel = tuple(np.clip(target.to_indices(position).round().astype(int), 0, np.subtract(part.shape, 1)))
        part[voxel] = min(part[voxel] or number, number)
    return numbers


def detection_on_scan(numbers: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """To picai_eval, findings that touch at a corner are one candidate, which must have one value."""
    detection, box = np.zeros(numbers.shape, dtype=np.float32), bounding_box(numbers)
    for candidate in components(numbers[box] > 0, structure=CORNERS_TOUCH) if len(peaks) else ():
        detection[box][candidate.box][candidate.mask] = peaks[candidate.values(numbers[box]) - 1].max()
    return detection


def _rounded_up(probability: float) -> float:
    """To float32. A calibrated threshold lies a hair below some case's score, which must stay above it."""
    rounded = np.float32(probability)
    return float(rounded if float(rounded) >= probability else np.nextafter(rounded, np.float32(1)))


def _grown(values: np.ndarray, start: tuple[int, ...], size: int) -> tuple[np.ndarray, ...]:
    """The indices of `size` connected voxels, reached from `start` by way of the highest."""
    frontier, met, taken = [(0.0, start)], {start}, list[tuple[int, ...]]()
    while frontier and len(taken) < size:
        taken.append(voxel := heapq.heappop(frontier)[1])
        for step in _NEIGHBOURS + voxel:
            if (
                (near := tuple(step.tolist())) not in met
                and (step >= 0).all()
                and (step < values.shape).all()
            ):
                met.add(near)
                heapq.heappush(frontier, (-float(values[near]), near))
    return tuple(np.transpose(taken))
