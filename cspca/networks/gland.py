"""Small T2W networks that find the gland when a study comes without its mask.

They use batch norm, because they train on crops and then see whole scans of any field of view.
MONAI's networks take seconds to import, which commands that only move weights save.
"""

from torch import Tensor, nn
from torch.nn import functional as F


class ZoneNetwork(nn.Module):
    """Gives the log-odds of gland, and of peripheral zone within it."""

    spacing_mm = (3.0, 1.25, 1.25)
    stride = (8, 16, 16)

    def __init__(self) -> None:
        from monai.networks.nets import DynUNet

        super().__init__()
        # It works at half the resolution in plane, and gives 2 x 2 pixels of each map from every cell.
        unet = DynUNet(
            spatial_dims=3,
            in_channels=1,
            out_channels=2 * 4,
            kernel_size=[3] * 4,
            strides=[(1, 2, 2), 2, 2, 2],
            upsample_kernel_size=[2] * 3,
            filters=(16, 32, 64, 96),
            norm_name="batch",
            act_name=("relu", {"inplace": True}),
        )
        # The whole would list each tensor twice in the state dict.
        self.unet = nn.Sequential(unet.skip_layers, unet.output_block)

    def forward(self, t2w: Tensor) -> Tensor:
        return F.pixel_shuffle(self.unet(t2w).float().transpose(1, 2), 2).transpose(1, 2)


def build_coarse_network() -> nn.Module:
    """The network of the finders that some stored weights carry. It gives the gland alone."""
    from monai.networks.nets import UNet

    return UNet(3, 1, 1, channels=(8, 16, 32, 48), strides=(2, 2, 2), num_res_units=1, norm="batch")
