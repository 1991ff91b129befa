"""A model that was trained elsewhere, run by its own rules, with all of its folds."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from cspca.networks.base import Backbone, Features
from cspca.networks.design import DESIGN, Design
from cspca.networks.foreign import build_foreign
from cspca.networks.frame import Frame
from cspca.networks.layers import channels_last, pointwise
from cspca.networks.own import recorder
from cspca.networks.windows import Windows

_LEAST_PROBABILITY = 1e-7


class AdoptedBackbone(Backbone):
    """Takes a batch of packed frames, and answers on their fields.

    Each fold has learned features of its own. `translations` express them in shared terms, so that one
    head can learn from any fold and then read the mean of all.
    """

    def __init__(self, design: Design, networks: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.design = design
        self.register_buffer(DESIGN, design.to_tensor())
        if not networks:
            first = build_foreign(design.network, design.arguments, design.numbers)
            networks = [first, *(copy.deepcopy(first) for _ in design.folds[1:])]
        self.folds = nn.ModuleList(networks)
        widths: Any = tuple(width for _, width, _ in design.layers)
        self.feature_channels = widths
        self.translations = nn.ModuleDict(
            {
                f"{fold}_{level}": nn.Conv3d(width, width, 1)
                for fold in range(len(networks))
                for level, width in enumerate(widths)
                if len(networks) > 1
            }
        )
        self.requires_grad_(False).eval()
        self.register_load_state_dict_pre_hook(_refuse_other_design)

    def train(self, mode: bool = True) -> "AdoptedBackbone":
        """It stays in inference mode."""
        return super().train(False)

    def features(self, image: Tensor) -> Features:
        return Features(*self._batch(image, with_features=True))

    def forward(self, image: Tensor, with_coarse: bool = False) -> Tensor:
        return self._batch(image, with_features=False)[0]

    @torch.no_grad()
    def _batch(self, images: Tensor, with_features: bool) -> list[Tensor]:
        answers = [self._answer(Frame.unpack(image), with_features) for image in images]
        logits, *features = (torch.stack(parts) for parts in zip(*answers, strict=True))
        return [logits, *map(channels_last, features)]

    def _answer(self, frame: Frame, with_features: bool) -> list[Tensor]:
        design = self.design
        if any(
            size < least for size, least in zip(frame.voxels.shape[1:], design.intake.window, strict=True)
        ):
            raise InputError(f"this adopted model needs at least {design.intake.window} voxels")
        windows, layers = Windows(design, frame), design.layers if with_features else []
        folds = [fold for fold in range(len(self.folds)) if not frame.left_out >> fold & 1]
        blended = frame.voxels.new_zeros(
            1 if design.averages_probabilities else design.outputs, *windows.shape
        )
        features = [frame.voxels.new_zeros(width, *windows.cells(stride)) for _, width, stride in layers]
        for box in windows.boxes:
            window, share = frame.voxels[None, :, *box], windows.share(box) / len(folds)
            for fold in folds:
                output, decoded = self.decode(fold, window, [name for name, *_ in layers])
                outputs = itertools.chain([output], self._of_mirrors(fold, window))
                blended[:, *box] += sum(map(self._averaged, outputs)) * (share / 2 ** len(design.mirrors))
                for level, (total, feature) in enumerate(zip(features, decoded, strict=True)):
                    if self.translations:
                        translation: Any = self.translations[f"{fold}_{level}"]
                        feature = pointwise(feature, translation)
                    windows.add_feature(total, feature[0], box)
        answer = windows.answer(blended)
        log_odds = (
            answer[0].logit(_LEAST_PROBABILITY) if design.averages_probabilities else self.log_odds(answer)
        )
        return [
            torch.stack([torch.zeros_like(log_odds), log_odds]),
            *(total / len(folds) for total in features),
        ]

    def decode(self, fold: int, window: Tensor, layers: Sequence[str]) -> tuple[Tensor, list[Tensor]]:
        """One fold's output for one window, and what its `layers` gave."""
        network, seen = self.folds[fold], list[list[Tensor]]([] for _ in layers)
        with ExitStack() as hooks:
            for name, outputs in zip(layers, seen, strict=True):
                hooks.enter_context(network.get_submodule(name).register_forward_hook(recorder(outputs)))
            return network(window), [outputs[0] for outputs in seen]

    def _of_mirrors(self, fold: int, window: Tensor) -> Iterator[Tensor]:
        axes = [axis + 2 for axis in self.design.mirrors]
        for count in range(1, len(axes) + 1):
            for flips in itertools.combinations(axes, count):
                yield self.folds[fold](window.flip(flips)).flip(flips)

    def _averaged(self, output: Tensor) -> Tensor:
        """What the source takes the mean of."""
        logits = output[0].float()
        return self.log_odds(logits).sigmoid()[None] if self.design.averages_probabilities else logits

    def log_odds(self, logits: Tensor) -> Tensor:
        """Of the outputs that count, from all of the source's."""
        positive = self.design.positive
        if self.design.activation == "sigmoid":
            return logits[positive].amax(0)
        others = [output for output in range(len(logits)) if output not in positive]
        return logits[positive].logsumexp(0) - logits[others].logsumexp(0)


def _refuse_other_design(
    backbone: AdoptedBackbone, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    """A server reloads tensors, and would go on running them by the earlier model's rules."""
    stored = state.get(prefix + DESIGN)
    if stored is not None and not torch.equal(stored.cpu(), backbone.design.to_tensor()):
        raise InputError(
            "these weights are of another adopted model than the one that was built; restart any server, "
            "and name a dataset to train a new head"
        )
