"""Any 3D segmentation network as a backbone, by the names of its decoder layers."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.networks.base import Backbone, Features
from cspca.networks.layers import without_autocast


class OwnNetwork(Backbone):
    """`network` gives a lesion logit, alone or after a background logit, for each voxel.

    `decoder_layers` names three of its modules, finest first. `channels` is the order in which it takes the
    sequences. `weights` is a file with its state dict, under `weights_key` if that is given.
    It is run once on an empty image of `probe_shape`, to find the widths of the layers.
    """

    wiring: Tensor

    def __init__(
        self,
        network: nn.Module,
        decoder_layers: Sequence[str],
        channels: Sequence[str] = SEQUENCES,
        weights: str | Path | None = None,
        weights_key: str | None = None,
        trains_with_modality_dropout: bool = False,
        probe_shape: Sequence[int] = (32, 64, 64),
    ) -> None:
        super().__init__()
        self.network = network
        self.decoder_layers = _checked_layers(network, decoder_layers)
        self.channel_order = _channel_order(channels)
        self.trains_with_modality_dropout = trains_with_modality_dropout
        if weights is not None:
            _load(network, Path(str(weights)), weights_key)
        self.output_layer: str | None = None
        self._probe(torch.zeros(1, len(SEQUENCES), *probe_shape))
        # Among the weights, so that their hash, which heads and cached features go by, covers it.
        digest = hashlib.sha256(repr((self.decoder_layers, self.channel_order)).encode()).digest()
        self.register_buffer("wiring", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_refuse_other_wiring)

    def features(self, image: Tensor) -> Features:
        return self._run(image, {})

    def _run(self, image: Tensor, more_hooks: Mapping[str, Callable[..., Any]]) -> Features:
        outputs: dict[str, list[Any]] = {name: [] for name in self.decoder_layers}
        hooks = [(name, recorder(seen)) for name, seen in outputs.items()] + list(more_hooks.items())
        if self.output_layer is not None and torch.is_autocast_enabled(image.device.type):
            hooks.append((self.output_layer, _again_in_float32))
        # The hooks last for one call, so a copy of this network never feeds the original.
        with ExitStack() as stack:
            for name, hook in hooks:
                stack.enter_context(self.network.get_submodule(name).register_forward_hook(hook))
            logits = self.network(image[:, self.channel_order])
        return Features(_two_class(logits, image), *(_feature(name, seen) for name, seen in outputs.items()))

    @torch.no_grad()
    def _probe(self, image: Tensor) -> None:
        names = {
            layer: name
            for name, layer in self.network.named_modules()
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)
        }
        order: list[str] = []
        self.eval()
        try:
            _, *decoder = self._run(
                image, dict.fromkeys(names.values(), lambda layer, *_: order.append(names[layer]))
            )
        except InputError:
            raise
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"the network cannot take {len(self.channel_order)} channels of {tuple(image.shape[2:])} "
                f"voxels; check its in_channels, or set channels or probe_shape: {error}"
            ) from error
        self.train()
        sizes = [level.shape[2:].numel() for level in decoder]
        if sizes != sorted(sizes, reverse=True):
            raise InputError(f"decoder_layers must run from finest to coarsest, but have {sizes} voxels")
        fine, middle, coarse = (level.shape[1] for level in decoder)
        self.feature_channels = (fine, middle, coarse)
        self.output_layer = order[-1] if order else None


def _checked_layers(network: nn.Module, names: Sequence[str]) -> list[str]:
    if isinstance(names, str) or len(names) != 3 or len(set(names)) != 3:
        raise InputError(f"decoder_layers must name three different layers, not {names!r}")
    known = [name for name, _ in network.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in known:
            close = get_close_matches(str(name), known) or [layer for layer in known if "." not in layer]
            raise InputError(f"{type(network).__name__} has no layer {name!r}; it has {', '.join(close)}")
    return list(names)


def _channel_order(channels: Sequence[str]) -> list[int]:
    if not channels or len(set(channels) & set(SEQUENCES)) != len(channels):
        raise InputError(f"channels must list some of {', '.join(SEQUENCES)}, once each, not {channels!r}")
    return [SEQUENCES.index(name) for name in channels]


def _load(network: nn.Module, path: Path, key: str | None) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(f"{path}: this is damaged, or holds more than tensors") from error
    if key is not None and not (isinstance(state, dict) and key in state):
        raise InputError(f"{path}: there is no entry {key!r} in it")
    try:
        network.load_state_dict(state if key is None else state[key])
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{path}: this is not the state dict of this {type(network).__name__}. "
            f"If that is one entry of the file, name it with weights_key. {error}"
        ) from error


def _refuse_other_wiring(own: OwnNetwork, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    stored = state.get(f"{prefix}wiring")
    if stored is not None and stored.tolist() != own.wiring.tolist():
        raise InputError(
            "these weights were trained with other decoder_layers or channels than this config's"
        )


def recorder(seen: list[Any]) -> Callable[..., None]:
    """A forward hook that adds a layer's output to `seen`."""
    caller = threading.get_ident()

    def record(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == caller:  # A server runs one network in several threads.
            # Copied, because the next layer may work in place.
            seen.append(output.clone() if isinstance(output, Tensor) else output)

    return record


def _again_in_float32(layer: nn.Module, inputs: tuple[Tensor], _output: Tensor) -> Tensor:
    """16-bit logits would tie the scores of cases."""
    with without_autocast(inputs[0]):
        return layer.forward(inputs[0].float())


def _feature(name: str, seen: list[Any]) -> Tensor:
    if len(seen) != 1:
        raise InputError(f"the layer {name!r} ran {len(seen)} times in one pass; name one that runs once")
    if not isinstance(seen[0], Tensor) or seen[0].ndim != 5:
        raise InputError(f"the layer {name!r} must give one 3D feature map, not {_describe(seen[0])}")
    return seen[0]


def _two_class(logits: Any, image: Tensor) -> Tensor:
    if not isinstance(logits, Tensor) or logits.shape[2:] != image.shape[2:] or logits.shape[1] > 2:
        raise InputError(
            f"the network must give one tensor of 1 or 2 channels and {tuple(image.shape[2:])} voxels, "
            f"not {_describe(logits)}. Check its out_channels, and turn deep supervision off."
        )
    logits = logits.float()
    return logits if logits.shape[1] == 2 else torch.cat([torch.zeros_like(logits), logits], dim=1)


def _describe(output: Any) -> str:
    return f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
