"""Finding the gland on a whole T2W scan, and refusing an answer that is no prostate."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage, special

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data import masks
from cspca.data.geometry import reach, sub_grid, upright
from cspca.data.volume import Volume
from cspca.networks.gland import GLAND_SPACING_MM, GLAND_STRIDE, build_gland_network
from cspca.provenance import weights_digest

_STATISTICS_MM = 96
"""Signal is scaled by this much of the scan's middle, so that the field of view does not matter."""
_MASK_SPACING_MM = (1.5, 1.0, 1.0)
_PLAUSIBLE_ML = (8, 300)
_LEAST_SHARE_IN_ONE_PIECE = 0.8
_LEAST_CONFIDENCE = 0.75


def _respaced(grid: Grid, spacing_mm: tuple[float, ...], multiple: int = 1) -> Grid:
    """A grid with the same axes and middle that covers `grid`."""
    extent = np.multiply(grid.shape, grid.voxel_mm)
    shape = multiple * np.ceil(np.round(extent / spacing_mm / multiple, 3)).astype(int)
    middle = tuple(grid.to_lps((np.array(grid.shape) - 1) / 2).tolist())
    return sub_grid(replace(grid, spacing=spacing_mm[::-1], origin=middle), -(shape - 1) / 2, shape)


def coarse_view(t2w: Volume) -> Volume:
    """The whole scan as the gland network sees it: upright, coarse and z-scored."""
    scan = upright(t2w)
    grid = _respaced(scan.grid, GLAND_SPACING_MM, GLAND_STRIDE)
    bins = np.clip(np.divide(grid.spacing, scan.grid.spacing).round(3).astype(int), 1, scan.grid.size)
    signal = grid.resample(sitk.BinShrink(sitk.Cast(scan.image(), sitk.sitkFloat32), bins.tolist()))
    scanned = reach(scan.grid, grid)
    half = np.divide(_STATISTICS_MM / 2, grid.voxel_mm).astype(int)
    middle = tuple(slice(max(n // 2 - h, 0), n // 2 + h) for n, h in zip(grid.shape, half, strict=True))
    sample = signal[middle][scanned[middle]]
    return replace(
        scan, array=np.where(scanned, (signal - sample.mean()) / (sample.std() or 1), 0), grid=grid
    )


class GlandFinder:
    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        self.digest = weights_digest(state)
        with torch.random.fork_rng(devices=[]):  # Finding a gland must not change a training run.
            self.network = build_gland_network().eval().requires_grad_(False)
        self.network.load_state_dict(state)

    def __call__(self, t2w: Volume) -> Volume:
        return self.in_view(coarse_view(t2w))

    def in_view(self, view: Volume) -> Volume:
        logits = self.network(torch.from_numpy(view.array)[None, None])[0, 0].numpy()
        pieces, count = ndimage.label(logits > 0)
        failure = f"{view.name}: no plausible gland was found, and no gland mask is given"
        if not count:
            raise InputError(f"{failure} (nothing looks like a prostate)")
        sizes = np.bincount(pieces[pieces > 0])
        largest = pieces == sizes.argmax()
        if sizes.max() < _LEAST_SHARE_IN_ONE_PIECE * sizes.sum():
            raise InputError(f"{failure} (there are {count} separate candidates)")
        if (confidence := special.expit(logits[largest]).mean()) < _LEAST_CONFIDENCE:
            raise InputError(f"{failure} (the network's confidence is only {confidence:.2f})")
        millilitres = sizes.max() * view.grid.voxel_mm3 / 1000
        if not _PLAUSIBLE_ML[0] <= millilitres <= _PLAUSIBLE_ML[1]:
            raise InputError(f"{failure} (the candidate measures {millilitres:.0f} mL)")

        (box,) = ndimage.find_objects(ndimage.binary_dilation(largest).astype(np.uint8))
        fine = _respaced(view.grid.cropped(box), _MASK_SPACING_MM)
        mask = fine.resample(view.grid.image(np.where(largest, logits, -np.abs(logits)))) > 0
        note = f"found by the network ({millilitres:.0f} mL)"
        gland = masks.as_gland(
            Volume(mask.view(np.uint8), fine, f"the gland found in {view.name}", notes=(note,))
        )
        if masks.shape_warnings(gland):
            raise InputError(f"{failure} (the candidate is not shaped like a prostate)")
        return gland
