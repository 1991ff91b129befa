"""The gated fusion of three branches that both MIGF backbones use."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.layers import channel_means, pointwise, voxelwise, without_autocast


class GatedBranches(nn.Module):
    """Three branches, weighted against each other, then gated voxel by voxel.

    With `isolated`, each branch sees one sequence only; otherwise all see the whole input.
    """

    def __init__(
        self, branches: Iterable[nn.Module], width: int, *, isolated: bool, shared_scorer: bool = False
    ) -> None:
        super().__init__()
        self.isolated = isolated
        self.branches = nn.ModuleList(branches)
        scorers, hidden = (1, width // 2) if shared_scorer else (3, width // 4)
        self.scorers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, 1)) for _ in range(scorers)
        )
        self.gate_hidden = nn.Conv3d(width, width, 1)
        self.gate = nn.Conv3d(width, width, 1)
        self.mix = nn.Conv3d(width, width, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        views = inputs.split(1, dim=1) if self.isolated else [inputs] * 3
        branches = [branch(view) for branch, view in zip(self.branches, views, strict=True)]
        # Rounding a share would err the same way in every voxel, so the shares stay in float32.
        with without_autocast(inputs):
            means = [channel_means(branch) for branch in branches]
            scores = [scorer(mean) for mean, scorer in zip(means, cycle(self.scorers))]
            shares = torch.stack(scores).softmax(0)[..., None, None, None]
        return voxelwise(partial(self._gated, shares), *branches)

    def _gated(self, shares: Tensor, *branches: Tensor) -> Tensor:
        first, second, third = (branch.float() for branch in branches)
        fused = (first * shares[0]).addcmul_(second, shares[1]).addcmul_(third, shares[2])
        # Every later layer, and the heads, magnify what the first level rounds.
        with without_autocast(fused) if self.isolated else nullcontext():
            gate = pointwise(F.silu(pointwise(fused, self.gate_hidden)), self.gate).sigmoid_()
            return pointwise(fused * gate.float(), self.mix).to(branches[0].dtype)
