"""A gland finder that was trained elsewhere. Its answers are checked like those of our own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from cspca.data.geometry import reach, upright
from cspca.data.volume import Volume
from cspca.glands.finder import plausible_gland
from cspca.glands.views import respaced
from cspca.networks.adopted import AdoptedBackbone
from cspca.networks.base import weights_digest
from cspca.networks.design import designs_in
from cspca.networks.frame import Frame

_SPACING_MM = (1.5, 1.0, 1.0)
_UNSEEN_LOG_ODDS = -10


class AdoptedFinder:
    """`state` is that of an `AdoptedBackbone` without layers for heads. Most studies never need it."""

    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        self.state = state

    @cached_property
    def digest(self) -> str:
        """What a cache of prepared studies knows it by."""
        return weights_digest(self.state)

    @cached_property
    def network(self) -> AdoptedBackbone:
        """Built on first use."""
        with torch.random.fork_rng(devices=[]):  # So that finding a gland never changes a training.
            network = AdoptedBackbone(designs_in(self.state)[""])
        network.load_state_dict({**self.state, "provenance": network.provenance})
        return network

    def __call__(self, t2w: Volume, **diffusion: Volume) -> Volume:
        view, log_odds = self.look(t2w, **diffusion)
        return plausible_gland(view, log_odds[None])

    def look(self, t2w: Volume, **diffusion: Volume) -> tuple[Volume, np.ndarray]:
        """The whole T2W on a coarser grid, and the log-odds of gland there."""
        grid = respaced(upright(t2w).grid, _SPACING_MM)
        taken = self.network.design.intake({"t2w": t2w, **diffusion})
        log_odds = self.network(Frame.of(taken, grid).packed()[None])[0, 1].numpy()
        view = replace(t2w, array=grid.take(t2w.array, t2w.grid), grid=grid)
        return view, np.where(reach(taken.scanned, grid), log_odds, np.float32(_UNSEEN_LOG_ODDS))
