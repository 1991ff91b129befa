"""The paper's Mambas: a U shape of state-space layers over tokens, bare or with three gated branches."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.base import Features
from cspca.networks.gate import GatedBranches
from cspca.networks.layers import without_autocast
from cspca.networks.padding import features_over_field, over_field, pad_to_multiple
from cspca.networks.scan import selective_scan
from cspca.networks.skeleton import EncoderDecoder, lesion_output

WIDTHS = (48, 96, 192, 384)
TOKEN = (2, 4, 4)
STATES = 16
CONTEXT = 4


class Mixer(nn.Module):
    """One residual Mamba layer on (batch, slices, rows, columns, width), scanned in raster order."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 2 * width
        self.norm = nn.LayerNorm(width)
        self.signal = nn.Linear(width, inner, bias=False)
        self.gate = nn.Linear(width, inner, bias=False)
        self.context = nn.Conv1d(inner, inner, CONTEXT, groups=inner)
        self.step = nn.Linear(inner, inner)
        nn.init.uniform_(self.step.bias, 1, 2)
        self.write_and_read = nn.Linear(inner, 2 * STATES, bias=False)
        self.log_rate = nn.Parameter(torch.arange(1.0, STATES + 1).log()[:, None].repeat(1, inner))
        self.pass_through = nn.Parameter(torch.ones(inner))
        self.output = nn.Linear(inner, width, bias=False)
        self.dropout = nn.Dropout(0.1)

    def forward(self, grid: Tensor) -> Tensor:
        tokens = self.norm(grid).flatten(1, -2)
        signal = F.silu(self._causal_convolution(self.signal(tokens)))
        write, read = self.write_and_read(signal).chunk(2, dim=-1)
        scanned = selective_scan(signal, F.softplus(self.step(signal)), -self.log_rate.exp(), write, read)
        mixed = (self.pass_through * signal + scanned) * F.silu(self.gate(tokens))
        return grid + self.dropout(self.output(mixed)).view_as(grid)

    def _causal_convolution(self, signal: Tensor) -> Tensor:
        # As a one-row channels-last image, which needs no transposed copy.
        row = F.pad(signal, (0, 0, CONTEXT - 1, 0)).unsqueeze(1).movedim(-1, 1)
        row = F.conv2d(row, self.context.weight.unsqueeze(2), self.context.bias, groups=self.context.groups)
        return row.movedim(1, -1).squeeze(1)


class OnTokens(nn.Sequential):
    """Layers that take their channels last, applied to a grid that has them first."""

    def forward(self, grid: Tensor) -> Tensor:
        return super().forward(grid.movedim(1, -1).contiguous()).movedim(-1, 1)


def stack(width: int) -> OnTokens:
    """Two state-space layers and a norm, over a grid's tokens."""
    return OnTokens(Mixer(width), Mixer(width), nn.LayerNorm(width))


def _norm(width: int, wanted: bool = True) -> nn.Module:
    return OnTokens(nn.LayerNorm(width)) if wanted else nn.Identity()


class Merge(nn.Module):
    """Each 2x2x2 tokens become one of twice the width."""

    def __init__(self, width: int, *, normed: bool) -> None:
        super().__init__()
        self.norm = _norm(8 * width, normed)
        self.project = OnTokens(nn.Linear(8 * width, 2 * width))

    def forward(self, grid: Tensor) -> Tensor:
        grid = pad_to_multiple(grid, (2, 2, 2))
        batch, width, slices, rows, columns = grid.shape
        cubes = grid.reshape(batch, width, slices // 2, 2, rows // 2, 2, columns // 2, 2)
        return self.project(self.norm(cubes.permute(0, 2, 4, 6, 3, 5, 7, 1).flatten(4).movedim(-1, 1)))


class Expand(nn.Module):
    """Each token becomes 2x2x2 of half the width, which are joined with the skip and scanned."""

    def __init__(self, width: int, *, normed: bool) -> None:
        super().__init__()
        self.project = nn.Linear(2 * width, 8 * width)
        self.norm = _norm(width, normed)
        self.join = nn.Sequential(OnTokens(nn.Linear(2 * width, width)), stack(width), _norm(width, normed))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        batch, _, slices, rows, columns = coarse.shape
        cubes = self.project(coarse.movedim(1, -1)).reshape(batch, slices, rows, columns, 2, 2, 2, -1)
        fine = cubes.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(batch, 2 * slices, 2 * rows, 2 * columns, -1)
        fine = over_field(fine.movedim(-1, 1), (1, 1, 1), skip.shape[2:])
        return self.join(torch.cat([self.norm(fine), skip], dim=1))


class Embed(nn.Conv3d):
    """Voxels to tokens, in float32 under any autocast: a scan's contrast is small beside its mean."""

    def __init__(self, sequences: int, width: int) -> None:
        super().__init__(sequences, width, TOKEN, stride=TOKEN)

    def forward(self, image: Tensor) -> Tensor:
        with without_autocast(image):
            return super().forward(image)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that sees the means of all channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Sequential(
            nn.Linear(width, width // 4), nn.SiLU(), nn.Linear(width // 4, width), nn.Sigmoid()
        )

    def forward(self, grid: Tensor) -> Tensor:
        return grid * self.scale(grid.mean((2, 3, 4)))[..., None, None, None]


class Mamba(EncoderDecoder):
    """The bare one, which embeds the three sequences together."""

    feature_channels = WIDTHS[:3]
    extra_norms = False

    def __init__(self) -> None:
        super().__init__()
        *levels, deepest = self._first_level(WIDTHS[0]), *map(self._level, WIDTHS[1:])
        self.encoder = nn.ModuleList(levels)
        self.down = nn.ModuleList(Merge(width, normed=self.extra_norms) for width in WIDTHS[:3])
        self.bottom = nn.Sequential(deepest, stack(WIDTHS[3]))
        self.decoder = nn.ModuleList(Expand(width, normed=self.extra_norms) for width in WIDTHS[:3])
        upsample = nn.Upsample(scale_factor=TOKEN, mode="trilinear")
        self.output = nn.Sequential(_norm(WIDTHS[0]), lesion_output(WIDTHS[0]), upsample)

    def _first_level(self, width: int) -> nn.Module:
        return nn.Sequential(Embed(3, width), stack(width))

    def _level(self, width: int) -> nn.Module:
        return stack(width)

    def features(self, image: Tensor) -> Features:
        padded = super().features(pad_to_multiple(image, TOKEN))
        strides = [[scale * size for size in TOKEN] for scale in (1, 2, 4)]
        return features_over_field(padded, strides, image.shape[2:])


class MigfMamba(Mamba):
    """Embeds each sequence in a gated branch of its own, so that one may be missing."""

    trains_with_modality_dropout = True
    extra_norms = True

    def _first_level(self, width: int) -> nn.Module:
        branches = [nn.Sequential(Embed(1, width), SqueezeExcite(width), stack(width)) for _ in range(3)]
        return nn.Sequential(GatedBranches(branches, width, isolated=True, shared_scorer=True), _norm(width))

    def _level(self, width: int) -> nn.Module:
        branches = [stack(width) for _ in range(3)]
        return nn.Sequential(GatedBranches(branches, width, isolated=False, shared_scorer=True), _norm(width))
