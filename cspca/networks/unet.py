"""MONAI's UNet, laid out as the PI-CAI baseline."""

import torch
from torch import Tensor, nn

from cspca.networks.base import Backbone, Features
from cspca.networks.layers import without_autocast
from cspca.networks.padding import features_over_field, pad_to_multiple

WIDTHS = (32, 64, 128, 256, 512, 1024)
STRIDES = ((2, 2, 2), (1, 2, 2), (1, 2, 2), (1, 2, 2), (2, 2, 2))
TOTAL_STRIDE = (4, 32, 32)
FEATURE_STRIDES = ((2, 2, 2), (2, 4, 4), (2, 8, 8))


class MonaiUNet(Backbone):
    """MONAI's own layers, with the decoder's features exposed for a head."""

    feature_channels = WIDTHS[:3]

    def __init__(self) -> None:
        from monai.networks.nets import UNet  # Seconds to import, which commands that only move weights save.

        super().__init__()
        self.unet = UNet(3, 3, 2, WIDTHS, STRIDES)  # type: ignore[arg-type]  # It takes strides per axis too.

    def features(self, image: Tensor) -> Features:
        down, skip, up = self.unet.model.children()
        hidden = down(pad_to_multiple(image, TOTAL_STRIDE))
        decoded = _decode(skip, hidden, levels=3)
        with without_autocast(image):
            logits = up(torch.cat([hidden, decoded[0]], dim=1).float())
        return features_over_field(Features(logits, *decoded), FEATURE_STRIDES, image.shape[2:])


def _decode(skip: nn.Module, inputs: Tensor, levels: int) -> list[Tensor]:
    """What the next `levels` nested blocks give, finest first. MONAI's block is down, skip connection, up."""
    block = skip.get_submodule("submodule")
    if levels == 1:
        return [block(inputs)]
    down, inner, up = block.children()
    hidden = down(inputs)
    coarser = _decode(inner, hidden, levels - 1)
    return [up(torch.cat([hidden, coarser[0]], dim=1)), *coarser]
