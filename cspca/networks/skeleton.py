"""The U shape that the nnU-Nets and the Mambas have in common."""

import math

import torch
from torch import Tensor, nn

from cspca.networks.base import Backbone, Features
from cspca.networks.layers import Float32Conv

LESION_PRIOR = 0.01


class EncoderDecoder(Backbone):
    """Three levels above a bottom. Each list runs from the finest level to the coarsest."""

    encoder: nn.ModuleList
    down: nn.ModuleList
    bottom: nn.Module
    decoder: nn.ModuleList
    output: nn.Module

    def features(self, image: Tensor) -> Features:
        skips = []
        hidden = image
        for level, down in zip(self.encoder, self.down, strict=True):
            skips.append(level(hidden))
            hidden = down(skips[-1])
        dec3 = self.decoder[2](self.bottom(hidden), skips.pop())
        dec2 = self.decoder[1](dec3, skips.pop())
        dec1 = self.decoder[0](dec2, skips.pop())
        return Features(self.output(dec1), dec1, dec2, dec3)


def lesion_output(width: int) -> Float32Conv:
    """An output layer that starts by finding lesions rare."""
    output = Float32Conv(width, 2)
    output.bias = nn.Parameter(torch.tensor([0.0, math.log(LESION_PRIOR / (1 - LESION_PRIOR))]))
    return output
