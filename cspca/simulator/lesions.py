"""Cancers, and the benign findings that overlap them in contrast."""

import numpy as np

from cspca.simulator.canvas import FIRST_MM, INNER_GLAND, PERIPHERAL_ZONE, VOXEL_MM, Shape, Tissue
from cspca.simulator.prostate import Prostate

_GRADE_SHARES = {2: 0.5, 3: 0.25, 4: 0.12, 5: 0.13}
_ADC_BY_GRADE = {1: 1.12, 2: 0.78, 3: 0.72, 4: 0.67, 5: 0.63}
_MEDIAN_MM3 = 1300
_MM3 = (120, 12000)


def paint_lesions(prostate: Prostate, has_cancer: bool) -> None:
    """Mimics are as common with a cancer as without, so they say nothing about the label."""
    rng = prostate.canvas.rng
    for mimic, mean_count in ((_inflammation, 0.9), (_stromal_nodule, 0.6), (_paired_patches, 0.3)):
        for _ in range(rng.poisson(mean_count)):
            mimic(prostate)
    if rng.random() < 0.25:
        _tumour(prostate, 1)
    count = has_cancer * (1 + (rng.random() < 0.1))
    for grade in sorted(rng.choice(list(_GRADE_SHARES), count, p=list(_GRADE_SHARES.values())).tolist()):
        _tumour(prostate, grade)


def _place_in(prostate: Prostate, zone: int) -> np.ndarray:
    """A random point of the zone, clear of the gland's very ends."""
    canvas = prostate.canvas
    box, _ = canvas.blob((0, 0, 0), prostate.radii * (0.75, 1.2, 1.3))
    voxels = np.argwhere(canvas.zones[box] == zone)
    voxels = voxels if len(voxels) else np.argwhere(canvas.zones[box])
    return FIRST_MM + (canvas.rng.choice(voxels) + [side.start for side in box]) * VOXEL_MM


def _along_capsule(prostate: Prostate, centre: np.ndarray, radius: float, stretch: float) -> Shape:
    """An irregular blob that is longer along the gland's rim than across it."""
    rng = prostate.canvas.rng
    angle = np.arctan2(centre[2] / prostate.width, centre[1] / prostate.depth)
    tangent = np.array([-np.sin(angle), np.cos(angle)])
    form = radius**2 * (np.eye(2) / stretch + np.outer(tangent, tangent) * (stretch - 1 / stretch))
    radii = (max(radius * rng.uniform(0.8, 1.3), 2.6), form[0, 0] ** 0.5, radius**2 / form[0, 0] ** 0.5)
    return prostate.canvas.blob(centre, radii, slant=form[0, 1] / form[0, 0], rough=rng.uniform(0.05, 0.16))


def _tumour(prostate: Prostate, grade: int) -> None:
    """Seven in ten are peripheral, and most others lie at the front. ISUP 1 is no significant cancer."""
    canvas, rng = prostate.canvas, prostate.canvas.rng
    if rng.random() < 0.7:
        host = prostate.tissues.peripheral
        centre = max((_place_in(prostate, PERIPHERAL_ZONE) for _ in range(2)), key=lambda place: place[1])
    else:
        host = prostate.tissues.transition
        centre = min((_place_in(prostate, INNER_GLAND) for _ in range(3)), key=lambda place: place[1])
    volume = np.clip(rng.lognormal(np.log(_MEDIAN_MM3 if grade > 1 else _MEDIAN_MM3 / 3), 0.95), *_MM3)
    radius, stretch = (volume * 3 / 4 / np.pi) ** (1 / 3), rng.uniform(1, 1.9)
    bulge_mm = rng.uniform(1, 4) if rng.random() < 0.5 else 0
    room = (canvas.zones > 0) | canvas.mask(*[prostate.outline(bulge_mm)] * (bulge_mm > 0))
    core = prostate.tissues.dense(rng.normal(_ADC_BY_GRADE[grade], 0.08), grade if grade > 1 else 0)
    # A tumour infiltrates, so normal tissue remains in it, and more so at its edge.
    core = _mixed(core, host, rng.uniform(0, 0.25))
    edge = _mixed(core, host, rng.uniform(0.03, 0.2))
    canvas.paint(_along_capsule(prostate, centre, radius, stretch), edge, within=room)
    canvas.paint(_along_capsule(prostate, centre, 0.7 * radius, stretch), core, within=room)


def _mixed(tissue: Tissue, host: Tissue, share: float) -> Tissue:
    return tissue._replace(
        t2w=tissue.t2w + share * (host.t2w - tissue.t2w), adc=tissue.adc + share * (host.adc - tissue.adc)
    )


def _inflammation(prostate: Prostate) -> None:
    """A wedge that points at the centre, or a diffuse patch, with mild restriction."""
    canvas, rng = prostate.canvas, prostate.canvas.rng
    is_wedge = rng.random() < 0.5
    radius, stretch = (rng.uniform(3, 6), rng.uniform(0.25, 0.5)) if is_wedge else (rng.uniform(6, 14), 1.5)
    tissue = prostate.tissues.dense(rng.normal(1.2 if is_wedge else 1.35, 0.1))
    tissue = tissue._replace(t2w=tissue.t2w * rng.uniform(1, 1.4), patches=0.2, water=1)
    shape = _along_capsule(prostate, _place_in(prostate, PERIPHERAL_ZONE), radius, stretch)
    canvas.paint(shape, tissue, within=canvas.zones == PERIPHERAL_ZONE)


def _stromal_nodule(prostate: Prostate) -> None:
    """It restricts like a cancer, but is round, has a capsule and lies deep in the transition zone."""
    canvas, rng = prostate.canvas, prostate.canvas.rng
    centre, radius = 0.65 * _place_in(prostate, INNER_GLAND), rng.uniform(3.5, 8)
    inner = canvas.zones == INNER_GLAND
    canvas.paint(canvas.blob(centre, radius + 1.5, rough=0.01), prostate.tissues.stroma, within=inner)
    tissue = prostate.tissues.dense(rng.normal(1.02, 0.08))
    tissue = tissue._replace(t2w=tissue.t2w * rng.uniform(1, 1.3), dots=0.3)
    canvas.paint(canvas.blob(centre, radius, rough=0.01), tissue, within=inner)


def _paired_patches(prostate: Prostate) -> None:
    """Compressed central zone on both sides of the midline, near the base."""
    canvas, rng = prostate.canvas, prostate.canvas.rng
    centre = prostate.radii * rng.uniform((0.35, 0.55, 0.12), (0.7, 0.75, 0.4))
    shape = canvas.blob(centre, rng.uniform((4, 3, 4), (8, 5, 8)))
    canvas.paint(shape, prostate.tissues.dense(rng.normal(1.03, 0.08)), within=canvas.zones > 0, paired=True)
