"""The finder that ships in the package. It is loaded, with torch, only once a study needs it."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cspca.data.volume import Volume

if TYPE_CHECKING:
    from cspca.glands.finder import GlandFinder

SHIPPED_WEIGHTS = Path(__file__).with_name("finder.pt")


@cache
def shipped_finder() -> "GlandFinder":
    import torch

    from cspca.glands.finder import GlandFinder

    state = torch.load(SHIPPED_WEIGHTS, weights_only=True)
    return GlandFinder(
        {name: each.float() if each.is_floating_point() else each for name, each in state.items()}
    )


class ShippedFinder:
    @property
    def digest(self) -> str:
        return shipped_finder().digest

    def __call__(self, t2w: Volume, **diffusion: Volume) -> Volume:
        return shipped_finder()(t2w)
