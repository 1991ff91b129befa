"""A source's own sliding windows, of which only those that weigh on the answer are run."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from analysis.masks import Box
from cspca.data.interpolation import centres, interpolation
from cspca.networks.design import Design
from cspca.networks.frame import Axis, Frame
from cspca.networks.layers import without_autocast

_NEGLIGIBLE = 1e-3
"""A window with less than this share of every wanted voxel is left out."""


class Windows:
    """The windows for one frame, and the way from their outputs to the frame's answer."""

    def __init__(self, design: Design, frame: Frame) -> None:
        self.frame = frame
        self.shape = frame.voxels.shape[1:]
        self.weight = _importance(design).to(frame.voxels.device)
        self.to_answer = [_to_answer(axis, self.shape[axis.source], design) for axis in frame.axes]
        wanted = [slice(0)] * 3
        for axis, matrix in zip(frame.axes, self.to_answer, strict=True):
            wanted[axis.source] = _extent(np.abs(matrix).max(axis=0) > 1e-5)
        sides = (_sides(design, *sizes) for sizes in zip(self.shape, design.intake.window, strict=True))
        boxes = list(itertools.product(*sides))
        total = self._coverage(boxes)
        is_wanted = torch.zeros_like(total)
        is_wanted[tuple(wanted)] = 1
        self.boxes = [box for box in boxes if (is_wanted[box] * self.weight / total[box]).max() > _NEGLIGIBLE]
        self.total = self._coverage(self.boxes).clamp(min=1e-30)

    def _coverage(self, boxes: Sequence[Box]) -> Tensor:
        total = self.weight.new_zeros(self.shape)
        for box in boxes:
            total[box] += self.weight
        return total

    def share(self, box: Box) -> Tensor:
        """A window's part in each of its voxels."""
        return self.weight / self.total[box]

    def answer(self, blended: Tensor) -> Tensor:
        """From the view's voxels to the answer's."""
        return self._mapped(blended, self.to_answer)

    def cells(self, stride: Sequence[float]) -> list[int]:
        """How many cells of a feature with this stride divide the answer."""
        return [max(2, round(axis.size * abs(axis.step) / stride[axis.source])) for axis in self.frame.axes]

    def add_feature(self, total: Tensor, feature: Tensor, box: Box) -> None:
        """Add a window's part to `total`, whose cells divide the answer."""
        to_cells, to_shares, reached = [], [], []
        for axis, count in zip(self.frame.axes, total.shape[1:], strict=True):
            side, cells = box[axis.source], feature.shape[axis.source + 1]
            size = side.stop - side.start
            positions = axis.positions(count).clip(0, self.shape[axis.source] - 1) - side.start
            reached.append(part := _extent((positions >= -0.5) & (positions < size - 0.5)))
            to_cells.append(interpolation(cells, (positions[part] + 0.5) * cells / size - 0.5, 1))
            to_shares.append(interpolation(size, positions[part], 0))
        if all(map(len, to_cells)):
            share = self._mapped(self.share(box)[None], to_shares)
            total[:, *reached] += self._mapped(feature, to_cells) * share

    def _mapped(self, grid: Tensor, matrices: Sequence[np.ndarray]) -> Tensor:
        read = [_extent(np.count_nonzero(matrix, axis=0)) for matrix in matrices]
        grid = grid.permute(0, *(axis.source + 1 for axis in self.frame.axes))[:, *read].float()
        with without_autocast(grid):
            for matrix, part in zip(matrices, read, strict=True):  # Each moves its axis to the end.
                grid = torch.tensordot(grid, torch.from_numpy(matrix[:, part]).to(grid), ([1], [1]))
        return grid


def _extent(used: np.ndarray) -> slice:
    (places,) = np.nonzero(used)
    return slice(int(places[0]), int(places[-1]) + 1) if len(places) else slice(0, 0)


def _sides(design: Design, size: int, window: int) -> list[slice]:
    """nnU-Net spreads its windows evenly. MONAI takes whole steps, and moves the last one back."""
    spare, step = size - window, window * (1 - design.overlap)
    if design.intake.framework == "nnunet":
        starts = np.linspace(0, spare, math.ceil(spare / step) + 1).round().astype(int).tolist()
    else:
        starts = [*range(0, spare, max(int(step), 1)), spare]
    return [slice(start, start + window) for start in starts]


def _importance(design: Design) -> Tensor:
    window, is_nnunet = design.intake.window, design.intake.framework == "nnunet"
    if not design.gaussian:
        return torch.ones(window)
    bells = [
        torch.exp(-32 * ((torch.arange(size) - (size // 2 if is_nnunet else (size - 1) / 2)) / size) ** 2)
        for size in window
    ]
    return torch.einsum("z,y,x->zyx", *bells).float().clamp(min=0 if is_nnunet else 1e-3)


def _to_answer(axis: Axis, size: int, design: Design) -> np.ndarray:
    """Smoothing, the removal of padding and interpolation, in one matrix."""
    positions, span = axis.positions(axis.size) - axis.start, axis.stop - axis.start
    if axis.stepwise:  # A slice often lies midway between two. nnU-Net's own arithmetic breaks the tie.
        exact = centres(span, round(span / abs(axis.step)))
        positions = exact[np.abs(positions[:, None] - exact).argmin(axis=1)]
    from_scan = interpolation(span, positions, 0 if axis.stepwise else design.order_back, "mirror")
    matrix = from_scan @ np.eye(span, size, axis.start, np.float32)
    if design.smoothing:
        matrix = matrix @ ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), design.smoothing, axis=0)
    return np.where(np.abs(matrix) > 1e-8, matrix, 0)  # A spline's far tail would be slow denormal numbers.
