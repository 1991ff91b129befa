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
    """The finder itself, with its weights widened to float32."""
    import torch

    from cspca.glands.finder import GlandFinder

    state = torch.load(SHIPPED_WEIGHTS, weights_only=True)
    return GlandFinder(
        {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in state.items()}
    )


class ShippedFinder:
    """Stands in for `shipped_finder()` until it is used."""

    @property
    def digest(self) -> str:
        return shipped_finder().digest

    def __call__(self, t2w: Volume, **diffusion: Volume) -> Volume:
        return shipped_finder()(t2w)
