"""The backbones and their heads."""

from analysis.errors import InputError
from cspca.networks.adopted import AdoptedBackbone
from cspca.networks.base import Backbone, Features, Network
from cspca.networks.design import AdoptedName
from cspca.networks.mamba import Mamba, MigfMamba
from cspca.networks.nnunet import Compact, MigfNnUNet, NnUNet
from cspca.networks.own import OwnNetwork
from cspca.networks.refinement import RefinedNetwork
from cspca.networks.unet import MonaiUNet

__all__ = [
    "BACKBONES",
    "DEFAULT_BACKBONE",
    "Backbone",
    "Features",
    "Network",
    "OwnNetwork",
    "RefinedNetwork",
    "build_backbone",
]

DEFAULT_BACKBONE = "migf_nnunet"
BACKBONES: dict[str, type[Backbone]] = {
    "migf_nnunet": MigfNnUNet,
    "nnunet": NnUNet,
    "unet": MonaiUNet,
    "mamba": Mamba,
    "migf_mamba": MigfMamba,
    "compact": Compact,
}


def build_backbone(name: str = DEFAULT_BACKBONE) -> Backbone:
    """An untrained backbone."""
    if isinstance(name, AdoptedName):
        return AdoptedBackbone(name.design)
    if name not in BACKBONES:
        raise InputError(
            f"there is no backbone {name!r}; choose from {', '.join(BACKBONES)}. "
            "A network of your own needs its config as a second --config_file."
        )
    return BACKBONES[name]()
