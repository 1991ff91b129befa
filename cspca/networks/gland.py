"""Small T2W networks that find the gland when a study comes without its mask.

They use batch norm, because they train on crops and then see whole scans of any field of view.
Importing MONAI would take longer than finding ten glands, so the packaged finder does without it.
"""

from collections import OrderedDict
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.layers import channels_last, convolve

_WIDTHS = (16, 32, 64, 96)


class ZoneNetwork(nn.Module):
    """Gives the log-odds of gland, and of peripheral zone within it."""

    spacing_mm = (3.0, 1.25, 1.25)
    stride = (8, 16, 16)

    def __init__(self) -> None:
        super().__init__()
        # It works at half the resolution in plane, and gives 2 x 2 pixels of each map from every cell.
        self.unet = nn.Sequential(
            _Level(1, _WIDTHS, (1, 2, 2)), _named(_named(nn.Conv3d(_WIDTHS[0], 2 * 4, 1)))
        )

    def initialised(self) -> Self:
        """With the random weights that training from nothing starts with."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(layer.weight, a=0.01)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        return self

    def forward(self, t2w: Tensor) -> Tensor:
        return F.pixel_shuffle(self.unet(t2w).float().transpose(1, 2), 2).transpose(1, 2)


class _Level(nn.Module):
    """One level of MONAI's `DynUNet` and all below it, under the same names."""

    def __init__(
        self, inputs: int, widths: tuple[int, ...], stride: tuple[int, int, int] = (2, 2, 2)
    ) -> None:
        super().__init__()
        width, below = widths[:2]
        self.downsample = _block(inputs, width, stride)
        self.next_layer = _Level(width, widths[1:]) if widths[2:] else _block(width, below, (2, 2, 2))
        enlarge = _named(nn.ConvTranspose3d(below, width, 2, 2, bias=False))
        self.upsample = nn.ModuleDict({"transp_conv": enlarge, "conv_block": _block(2 * width, width)})

    def forward(self, inputs: Tensor) -> Tensor:
        skip = self.downsample(inputs)
        enlarged = self.upsample["transp_conv"](self.next_layer(skip))
        return self.upsample["conv_block"](torch.cat([enlarged, skip], dim=1))


class _Convolution(nn.Conv3d):
    def forward(self, inputs: Tensor) -> Tensor:
        return convolve(channels_last(inputs), self.weight, self.stride)


def _block(inputs: int, width: int, stride: tuple[int, int, int] = (1, 1, 1)) -> nn.Module:
    layers = OrderedDict[str, nn.Module]()
    for number, (channels, step) in enumerate([(inputs, stride), (width, (1, 1, 1))], start=1):
        layers[f"conv{number}"] = _named(_Convolution(channels, width, 3, step, padding=1, bias=False))
        layers[f"norm{number}"] = nn.BatchNorm3d(width)
        layers[f"relu{number}"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


def _named(layer: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(conv=layer))


def build_coarse_network() -> nn.Module:
    """The network of the finders that some stored weights carry. It gives the gland alone."""
    from monai.networks.nets import UNet

    return UNet(3, 1, 1, channels=(8, 16, 32, 48), strides=(2, 2, 2), num_res_units=1, norm="batch")
