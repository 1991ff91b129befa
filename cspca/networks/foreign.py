"""Building nnU-Net's and MONAI's networks from data. Classes come from a list, not from an import."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.networks.layers import channels_last, convolve, instance_norm, uses_one_dnn, without_autocast

NNUNET_NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet")
MONAI_NETWORKS = (
    *("UNet", "DynUNet", "SegResNet", "SegResNetDS", "BasicUNet", "AttentionUnet", "VNet", "MedNeXt"),
    *("SwinUNETR", "UNETR"),
)
_FOR_TRAINING_ONLY = re.compile(r"deep_supervision_heads\.|super_head\.")
_TAKE_ANY_MEMORY_LAYOUT = (*NNUNET_NETWORKS, "UNet", "DynUNet")
_NNUNET_PARTS: dict[str, list[type]] = {
    "conv_op": [nn.Conv3d],
    "norm_op": [nn.InstanceNorm3d, nn.BatchNorm3d],
    "dropout_op": [nn.Dropout3d, nn.Dropout],
    "nonlin": [nn.LeakyReLU, nn.ReLU, nn.GELU, nn.ELU, nn.SiLU, nn.Mish, nn.PReLU],
}


def build_foreign(
    name: str, arguments: Mapping[str, Any], numbers: int, state: Mapping[str, Any] | None = None
) -> nn.Module:
    """The network for weights of so many `numbers`, ready for inference. `state` is its own framework's."""
    try:
        with _no_larger_than(numbers, name):
            network = _nnunet(name, arguments) if name in NNUNET_NETWORKS else _monai(name, arguments)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AssertionError, RuntimeError) as error:
        raise InputError(f"the model's settings do not make a {name}: {error}") from error
    if state is not None:
        network.load_state_dict(_unwrapped(state, network.state_dict()))
    if name in NNUNET_NETWORKS:
        _drop_repeats(network)
    if name in _TAKE_ANY_MEMORY_LAYOUT:
        _quicken(network)
    return network.eval().requires_grad_(False)


@contextmanager
def _no_larger_than(numbers: int, name: str) -> Iterator[None]:
    """A layer registers a tensor before it fills it, so a few bytes of settings cannot take all memory."""
    room, thread = 2 * numbers, threading.get_ident()  # Some biases are dropped after they are built.

    def count(_layer: nn.Module, _name: str, tensor: Tensor) -> None:
        nonlocal room
        if threading.get_ident() == thread and (room := room - tensor.numel()) < 0:
            raise InputError(f"the {name} that is described is far larger than its weights")

    with register_module_parameter_registration_hook(count):
        yield


def _unwrapped(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Without what DDP, `torch.compile` or Lightning put before every name, or heads that were left off."""
    first = next(iter(own))
    prefix = min((name.removesuffix(first) for name in state if name.endswith(first)), key=len, default="")
    if all(name.startswith(prefix) for name in state):
        state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    return {name: state[name] for name in state if name in own or not _FOR_TRAINING_ONLY.search(name)}


def _monai(name: str, arguments: Mapping[str, Any]) -> nn.Module:
    from monai.networks import nets  # Seconds to import, which commands that only move weights save.

    if name not in MONAI_NETWORKS:
        known = ", ".join((*NNUNET_NETWORKS, *MONAI_NETWORKS))
        raise InputError(f"the network {name!r} is none of those that can be adopted ({known})")
    if name.endswith("UNETR") and not find_spec("einops"):
        raise InputError(f"MONAI's {name} needs another package: pip install einops")
    return getattr(nets, name)(**arguments)


def _nnunet(name: str, arguments: Mapping[str, Any]) -> nn.Module:
    try:
        from dynamic_network_architectures.architectures import unet  # type: ignore[import-untyped]
    except ImportError as error:
        raise InputError(
            "an nnU-Net is built by nnU-Net's own network package: pip install 'cspca[nnunet]', or "
            "pip install dynamic-network-architectures"
        ) from error
    parts = {key: _part(key, arguments[key]) for key in _NNUNET_PARTS if arguments.get(key)}
    return getattr(unet, name)(**{**arguments, **parts, "deep_supervision": False})


def _part(key: str, name: str) -> type:
    for part in _NNUNET_PARTS[key]:
        if name in (f"torch.nn.{part.__name__}", f"{part.__module__}.{part.__name__}"):
            return part
    known = ", ".join(part.__name__ for part in _NNUNET_PARTS[key])
    raise InputError(f"the {key} {name!r} is none of those that can be adopted ({known})")


def _drop_repeats(network: nn.Module) -> None:
    """nnU-Net holds most layers under four names, and gives each a bias that its instance norm takes away."""
    del network.get_submodule("decoder").encoder
    for block in list(network.modules()):
        if isinstance(layers := getattr(block, "all_modules", None), nn.Sequential):
            for name in [name for name, _ in block.named_children() if name != "all_modules"]:
                delattr(block, name)
            if len(layers) > 1 and _is_plain_instance_norm(layers[1]):
                layers[0].register_parameter("bias", None)


def _is_plain_instance_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.InstanceNorm3d and layer.eps == 1e-5 and not layer.track_running_stats


def _quicken(network: nn.Module) -> None:
    """The same layers and tensors, computed as in our own networks."""
    for layer in network.modules():
        if type(layer) is nn.Conv3d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            layer.__class__ = _Conv
        elif _is_plain_instance_norm(layer):
            layer.__class__ = _InstanceNorm
    network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]


class _Conv(nn.Conv3d):
    def forward(self, inputs: Tensor) -> Tensor:
        if min(self.in_channels, self.out_channels) > len(SEQUENCES):
            return self._convolve(channels_last(inputs))
        with without_autocast(inputs):  # A scan's contrast and the logits both need more than 16 bits.
            return self._convolve(channels_last(inputs.float()))

    def _convolve(self, inputs: Tensor) -> Tensor:
        steps: Any = self.padding, self.stride, self.dilation, self.groups
        if (self.kernel_size, *steps) == ((3, 3, 3), *[(1, 1, 1)] * 3, 1):
            outputs = convolve(inputs, self.weight)
            return outputs if self.bias is None else outputs.add_(self.bias.view(-1, 1, 1, 1))
        if uses_one_dnn(inputs):
            return torch.mkldnn_convolution(inputs, self.weight, self.bias, *steps)
        return super().forward(inputs)


class _InstanceNorm(nn.InstanceNorm3d):
    def forward(self, inputs: Tensor) -> Tensor:
        return instance_norm(inputs, self.weight, self.bias)
