"""Small studies and runs whose answers are known by construction."""

import numpy as np
from scipy.spatial.transform import Rotation

from analysis.grid import Grid
from analysis.prepared import PreparedStudy
from analysis.run_header import RunHeader
from analysis.run_writer import CaseInfo, RunWriter

SHAPE = (10, 48, 48)
OBLIQUE = tuple(Rotation.from_euler("xz", [18, 7], degrees=True).as_matrix().ravel())
GRID = Grid(SHAPE[::-1], (1.0, 1.0, 3.0), (31.0, -12.0, -60.0), OBLIQUE)
BACKGROUND = {"t2w": 400.0, "hbv": 100.0, "adc": 1400.0}
CANCER = {"t2w": -0.4, "hbv": 0.6, "adc": -0.5}
LESION = np.s_[4:6, 26:32, 10:16]
MIMIC = np.s_[4:6, 12:17, 28:33]


def flipped_scan(grid, spacing=(0.7, 0.7, 3.0), margin=12):
    """A wider grid in the same plane, stored with its columns and slices reversed."""
    size = np.ceil(np.multiply(grid.size, grid.spacing) / spacing).astype(int) + margin * np.array([2, 2, 0])
    axes = np.reshape(grid.direction, (3, 3))
    start = [size[0] - 1 - margin, -margin, size[2] - 1] * np.array(spacing)
    origin = np.add(grid.origin, axes @ start)
    return Grid(tuple(size.tolist()), spacing, tuple(origin), tuple((axes * [-1, 1, -1]).ravel()))


def painted(*boxes, shape=SHAPE):
    mask = np.zeros(shape, dtype=bool)
    for box in boxes:
        mask[box] = True
    return mask


def make_study(lesions=(), mimics=(), *, scan_grid=None, noise=0.0, seed=0, likeness=1.0):
    """Lesions have exactly the CANCER contrast, and mimics `likeness` times it."""
    rng = np.random.default_rng(seed)
    scan_grid = scan_grid or flipped_scan(GRID)
    lesion, mimic = painted(*lesions), painted(*mimics)
    signal = {
        name: np.float32(
            level * (1 + CANCER[name] * (lesion + likeness * mimic) + rng.normal(0, noise, SHAPE))
        )
        for name, level in BACKGROUND.items()
    }
    return PreparedStudy(
        grid=GRID,
        scan_grid=scan_grid,
        signal=signal,
        inside=np.ones(SHAPE, dtype=bool),
        gland=painted(np.s_[1:9, 6:42, 4:44]),
        lesion=lesion.astype(np.uint8),
        scan_lesion_voxels=np.flatnonzero(scan_grid.resample(GRID.image(lesion), nearest=True)),
        phantom=True,
    )


def logit_map(*peaks):
    """A quiet map with a plateau for each (box, log-odds)."""
    logits = np.full(SHAPE, -9.0, dtype=np.float32)
    for box, value in peaks:
        logits[box] = value
    return logits


def write_run(folder, cases, *, threshold=0.5, failures=(), **description):
    """`cases` holds (CaseInfo, study, logits) or (CaseInfo, study, logits, bare logits)."""
    prepared = folder.parent / f"{folder.name}-prepared"
    writer = RunWriter(folder, prepared, RunHeader(threshold=threshold, **{"model": "test"} | description))
    for number, (case, study, *maps) in enumerate(cases):
        study.save(prepared / f"{number}.npz")
        writer.add(case, study, f"{number}.npz", *maps)
    for case in failures:
        writer.add_failure(case, "the T2W file is truncated")
    writer.finish()
    return folder


def refined_cohort(count=24, seed=0, ids=None):
    """Every second case has cancer and all have a mimic, which the head weakens and the backbone flags."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        label, case_id = number % 2, ids[number] if ids else f"{number:03}"
        study = make_study([LESION] * label, [MIMIC], noise=0.08, seed=number, likeness=0.6 + number % 5 / 10)
        hit = [(LESION, rng.uniform(2, 4))] * label
        strength = rng.uniform(1, 5)
        case = CaseInfo(case_id, f"patient {number}", label, {"site": "AB"[number // 2 % 2]})
        yield case, study, logit_map(*hit, (MIMIC, strength - 3.2)), logit_map(*hit, (MIMIC, strength))
