"""A small T2W network that finds the gland when a study comes without its mask."""

from torch import nn

GLAND_SPACING_MM = (4.0, 3.0, 3.0)
GLAND_STRIDE = 8


def build_gland_network() -> nn.Module:
    from monai.networks.nets import UNet  # Seconds to import, which commands that only move weights save.

    # Batch norm, because it trains on crops and then sees whole scans of any field of view.
    return UNet(3, 1, 1, channels=(8, 16, 32, 48), strides=(2, 2, 2), num_res_units=1, norm="batch")
