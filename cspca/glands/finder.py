"""Finding the gland on a whole T2W scan, and refusing an answer that is no prostate."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage, special

from cspca.data import masks
from cspca.data.geometry import upright
from cspca.data.refused_gland import ImplausibleGlandError
from cspca.data.volume import Volume
from cspca.glands.views import coarse_view, respaced, zone_view
from cspca.networks.base import weights_digest
from cspca.networks.gland import ZoneNetwork, build_coarse_network
from cspca.simulator.canvas import INNER_GLAND, PERIPHERAL_ZONE

_CLOSE_UP_MM = (120, 120, 120)
_MASK_SPACING_MM = (1.5, 1.0, 1.0)
_PLAUSIBLE_ML = (8, 300)
_LEAST_SHARE_IN_ONE_PIECE = 0.8
_LEAST_CONFIDENCE = 0.75


class GlandFinder:
    """`state` is that of a `ZoneNetwork`, or of the coarse network."""

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        self.digest = weights_digest(state)
        self.knows_zones = any(name.startswith("unet.") for name in state)
        with torch.device("meta"):  # Draws no random numbers, so finding a gland never changes a training.
            self.network = ZoneNetwork() if self.knows_zones else build_coarse_network()
        self.network.load_state_dict(state, assign=True)
        self.network.eval().requires_grad_(False)

    def __call__(self, t2w: Volume, **diffusion: Volume) -> Volume:
        return plausible_gland(*self._look(t2w))

    def zones(self, t2w: Volume) -> np.ndarray:
        """The zones' labels on the scan's own grid."""
        view, logits = self._look(t2w)
        plausible_gland(view, logits)
        gland, peripheral = _only(_largest_piece(logits[0]), logits[0]), logits[1]
        in_gland, in_zone = (t2w.grid.take(part, view.grid) > 0 for part in (gland, peripheral))
        return in_gland * np.where(in_zone, np.uint8(PERIPHERAL_ZONE), np.uint8(INNER_GLAND))

    def peripheral_zone(self, t2w: Volume) -> np.ndarray:
        """Where the gland would be peripheral zone, on a scan that is already cut to the gland's field."""
        view = zone_view(t2w)
        return t2w.grid.take(self._logits(view.array)[1], view.grid) > 0

    def _look(self, t2w: Volume) -> tuple[Volume, np.ndarray]:
        """A view, and the network's maps of it."""
        if not self.knows_zones:
            view = coarse_view(t2w)
            return view, self._logits(view.array)
        scan = upright(t2w)
        view = zone_view(scan)
        logits = self._logits(view.array)
        if not (candidate := _largest_piece(np.where(view.array == 0, 0, logits[0]))).any():
            return view, np.minimum(logits, 0)
        # A second look, centred and scaled on the candidate, makes the field of view immaterial.
        centre = scan.grid.to_indices(view.grid.to_lps(ndimage.center_of_mass(candidate))).round()
        half = np.divide(_CLOSE_UP_MM, scan.grid.voxel_mm) // 2
        ends = np.clip([centre - half, centre + half], 0, scan.grid.shape).astype(int).tolist()
        box = tuple(map(slice, *ends))
        view = zone_view(replace(scan, array=scan.array[box], grid=scan.grid.cropped(box)))
        logits = (self._logits(view.array) + self._logits(view.array[..., ::-1].copy())[..., ::-1]) / 2
        return view, np.where(view.array == 0, -np.abs(logits), logits)

    def _logits(self, view: np.ndarray) -> np.ndarray:
        return self.network(torch.from_numpy(view)[None, None])[0].numpy()


def _largest_piece(logits: np.ndarray) -> np.ndarray:
    pieces, _ = ndimage.label(logits > 0)
    return (pieces > 0) & (pieces == np.bincount(pieces[pieces > 0], minlength=1).argmax())


def _only(piece: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return np.where(piece, logits, -np.abs(logits))


def plausible_gland(view: Volume, maps: np.ndarray) -> Volume:
    """The gland that the first of `maps` gives log-odds for, unless it is no prostate."""
    logits = maps[0]
    found, largest = logits > 0, _largest_piece(logits)

    def refusal(cause: str) -> ImplausibleGlandError:
        message = f"{view.name}: no plausible gland was found, and no gland mask is given ({cause})"
        return ImplausibleGlandError(message, view, found)

    if not found.any():
        raise refusal("nothing looks like a prostate")
    if largest.sum() < _LEAST_SHARE_IN_ONE_PIECE * found.sum():
        raise refusal("there are separate candidates")
    if (confidence := special.expit(logits[largest]).mean()) < _LEAST_CONFIDENCE:
        raise refusal(f"the network's confidence is only {confidence:.2f}")
    millilitres = largest.sum() * view.grid.voxel_mm3 / 1000
    if not _PLAUSIBLE_ML[0] <= millilitres <= _PLAUSIBLE_ML[1]:
        raise refusal(f"the candidate measures {millilitres:.0f} mL")

    (box,) = ndimage.find_objects(ndimage.binary_dilation(largest).astype(np.uint8))
    fine = respaced(view.grid.cropped(box), _MASK_SPACING_MM)
    mask = fine.resample(view.grid.image(_only(largest, logits))) > 0
    note = "found by the network"
    gland = masks.as_gland(
        Volume(mask.view(np.uint8), fine, f"the gland found in {view.name}", notes=(note,))
    )
    if masks.shape_warnings(gland):
        raise refusal("the candidate is not shaped like a prostate")
    return gland
