"""A 3x3x3 convolution with under half the multiplications, for float32 on a CPU.

Winograd's method, along the slices only: 8 output slices take 10 two-dimensional convolutions in place of 24.
In channels-last memory each slice is one contiguous row, so the transforms are plain matrix products.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Small points and their reciprocals keep the largest rounding error below 1e-4 of the output's spread.
_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -3 / 4)
_MAX_TILE = len(_POINTS) - 1
_SAME_SIZE: dict[str, Any] = {"padding": (1, 1), "stride": (1, 1), "dilation": (1, 1), "groups": 1}


class _Tile(NamedTuple):
    reads: slice
    to_points: Tensor
    writes: slice
    from_points: Tensor


def repays_tiling(inputs: Tensor) -> bool:
    """With few slices, pixels or channels, the transforms cost more than they save."""
    batch, channels, slices, rows, columns = inputs.shape
    return slices >= 4 and channels >= 16 and batch * rows * columns >= 512


def convolve_in_tiles(inputs: Tensor, weight: Tensor) -> Tensor:
    """Equals `conv3d(inputs, weight, padding=1)` up to rounding, and gives channels-last memory."""
    kernel_to_points, tiles = _plan(inputs.shape[2])
    taps = weight.permute(2, 0, 3, 4, 1)
    kernels = (kernel_to_points @ taps.flatten(1)).unflatten(1, taps.shape[1:])
    return _TiledConvolution.apply(inputs.movedim(1, -1).contiguous(), kernels, tiles).movedim(-1, 1)


@cache
@torch.inference_mode(False)  # The matrices may be made in inference and used again in training.
def _plan(slices: int) -> tuple[Tensor, list[_Tile]]:
    size = -(-slices // -(-slices // _MAX_TILE))

    def powers(count: int) -> Tensor:
        """Evaluates a polynomial of `count` coefficients at each point, and at infinity."""
        finite = np.vander(_POINTS[: size + 1], count, increasing=True)
        return torch.from_numpy(np.vstack([finite, np.eye(count)[-1]]))

    to_points, from_points = powers(size + 2).inverse().T.float(), powers(size).T.float()
    tiles = []
    for start in range(0, slices, size):
        # Slices beyond either end are zero, so their columns are left out.
        first, last, stop = max(start - 1, 0), min(start + size + 1, slices), min(start + size, slices)
        columns = to_points[:, first - start + 1 : last - start + 1].contiguous()
        rows = from_points[: stop - start].contiguous()
        tiles.append(_Tile(slice(first, last), columns, slice(start, stop), rows))
    return powers(3).float(), tiles


def _combine(matrix: Tensor, volumes: Tensor) -> list[Tensor]:
    """One batch of images for each row of `matrix`, which weights the slices of `volumes`."""
    images = volumes.new_empty(len(matrix), len(volumes), *volumes.shape[2:])
    for volume, image in zip(volumes, images.unbind(1), strict=True):
        torch.mm(matrix, volume.flatten(1), out=image.flatten(1))
    return list(images.movedim(-1, 2))


def _scatter(matrix: Tensor, images: list[Tensor], volumes: Tensor, keep: bool) -> None:
    """The reverse: write weighted sums of `images` into the slices of `volumes`, or with `keep` add them."""
    stacked = torch.stack([image.movedim(1, -1) for image in images])
    for volume, image in zip(volumes, stacked.unbind(1), strict=True):
        volume.flatten(1).addmm_(matrix, image.flatten(1), beta=keep)


class _TiledConvolution(torch.autograd.Function):
    """Has its own gradient so that no transformed copy is kept. All tensors have their channels last."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, kernels: Tensor, tiles: list[_Tile]) -> Tensor:
        ctx.save_for_backward(inputs, kernels)
        ctx.tiles = tiles
        outputs = inputs.new_empty(*inputs.shape[:-1], kernels.shape[1])
        for tile in tiles:
            pairs = zip(_combine(tile.to_points, inputs[:, tile.reads]), kernels.movedim(-1, 2), strict=True)
            products = [torch.mkldnn_convolution(*pair, None, **_SAME_SIZE) for pair in pairs]
            _scatter(tile.from_points, products, outputs[:, tile.writes], keep=False)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        inputs, kernels = ctx.saved_tensors
        for_inputs = torch.zeros_like(inputs) if ctx.needs_input_grad[0] else None
        for_kernels = torch.zeros_like(kernels)
        for tile in ctx.tiles:
            triples = zip(
                _combine(tile.from_points.T, gradient[:, tile.writes]),
                _combine(tile.to_points, inputs[:, tile.reads]),
                kernels.movedim(-1, 2),
                strict=True,
            )
            at_points = [_gradients(*triple, for_image=for_inputs is not None) for triple in triples]
            for total, (_, for_kernel, _) in zip(for_kernels.movedim(-1, 2), at_points, strict=True):
                total += for_kernel
            if for_inputs is not None:
                for_images = [for_image for for_image, _, _ in at_points]
                _scatter(tile.to_points.T, for_images, for_inputs[:, tile.reads], keep=True)
        return for_inputs, for_kernels, None


def _gradients(gradient: Tensor, image: Tensor, kernel: Tensor, for_image: bool) -> tuple[Tensor, ...]:
    wanted = {"transposed": False, "output_padding": (0, 0), "output_mask": (for_image, True, False)}
    return torch.ops.aten.convolution_backward(gradient, image, kernel, None, **_SAME_SIZE, **wanted)
