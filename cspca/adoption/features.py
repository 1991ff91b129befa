"""Finding the layers that the heads read, and making every fold's features mean the same."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from analysis.errors import InputError
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import list_series
from cspca.data.preparation import read_study
from cspca.networks.adopted import AdoptedBackbone
from cspca.networks.design import Design
from cspca.simulator.cohort import write_phantoms

_PHANTOMS = 4
_SUSPECT_QUANTILE, _SUSPECT_WEIGHT = 0.995, 40
"""Lesions are a tiny part of a scan, and are what the heads must see alike in every fold."""
_MOST_CELLS = 40_000
_RIDGE = 1e-2


@torch.no_grad()
def probe(network: nn.Module, design: Design) -> dict[str, torch.Size]:
    """Run one window. Gives the shapes of the layers that ran once, in the order in which they finished."""
    shapes: list[tuple[str, torch.Size]] = []

    def note(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 5:
            shapes.append((name, output.shape[1:]))

    window = design.intake.window
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        try:
            output = network(torch.zeros(1, len(design.intake.channels), *window))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"the {design.network} cannot take a window of {window} voxels: {error}"
            ) from error
    if not isinstance(output, Tensor) or output.shape[1:] != (design.outputs, *window):
        raise InputError(
            f"the {design.network} must give one tensor of {design.outputs} channels and {window} voxels"
        )
    runs = Counter(name for name, _ in shapes)
    return {name: shape for name, shape in shapes if runs[name] == 1}


def decoder_layers(
    shapes: dict[str, torch.Size], design: Design, names: Sequence[str] | None
) -> list[tuple[str, int, list[float]]]:
    """Those named, or else the last layer at each of the three finest resolutions."""
    if names is None:
        last = {
            shape[1:].numel(): name
            for name, shape in shapes.items()
            if shape[0] != design.outputs and not np.mod(design.intake.window, shape[1:]).any()
        }
        names = [last[size] for size in sorted(last, reverse=True)[:3]]
    if len(set(names)) != 3 or not set(names) <= shapes.keys():
        raise InputError(
            f"the heads need three layers that each give one feature map, not {', '.join(names)}. Name them "
            f"with --decoder_layers, finest first, from: {', '.join(filter(None, shapes)):.600}"
        )
    return [
        (name, shapes[name][0], np.divide(design.intake.window, shapes[name][1:]).tolist()) for name in names
    ]


@torch.no_grad()
def fit_translations(backbone: AdoptedBackbone) -> None:
    """On what the folds make of the same few phantoms. No logit depends on it."""
    folds, names = range(len(backbone.folds)), [name for name, *_ in backbone.design.layers]
    if not backbone.translations:
        return
    moments: list[Any] = [0] * len(names)
    for window in _phantom_windows(backbone.design):
        outputs, decoded = zip(*(backbone.decode(fold, window, names) for fold in folds), strict=True)
        log_odds = backbone.log_odds(torch.cat(outputs).mean(0))
        is_suspect = log_odds > np.quantile(log_odds.numpy(), _SUSPECT_QUANTILE)
        for level, features in enumerate(zip(*decoded, strict=True)):
            suspect = F.adaptive_avg_pool3d(is_suspect[None, None].float(), features[0].shape[2:])
            some = np.s_[:, :: suspect.numel() // _MOST_CELLS | 1]
            weight, *parts = (part[0].flatten(1)[some].double() for part in (suspect, *features))
            rows = torch.cat([torch.ones_like(weight), *parts])
            moments[level] += (rows * (1 + _SUSPECT_WEIGHT * weight)) @ rows.T
    for level, moment in enumerate(moments):
        for fold, (weight, bias) in enumerate(_shared_directions(moment / moment[0, 0], len(folds))):
            state = {"weight": weight[..., None, None, None], "bias": bias}
            backbone.translations[f"{fold}_{level}"].load_state_dict(state)


def _shared_directions(moment: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Each fold's affine map onto the directions in which all agree most: canonical correlation analysis.

    `moment` holds the mean products of a constant 1 and every fold's features.
    """
    mean = moment[0, 1:]
    covariance, width = moment[1:, 1:] - mean.outer(mean), len(mean) // count
    whiteners = []
    for start in range(0, len(mean), width):
        variances, axes = torch.linalg.eigh(covariance[start : start + width, start : start + width])
        whiteners.append(axes / (variances + _RIDGE * variances.mean() + 1e-12).sqrt())
    whitener = torch.block_diag(*whiteners)
    shared = torch.linalg.eigh(whitener.T @ covariance @ whitener)[1][:, -width:]
    maps = (count**0.5 * whitener @ shared).T.chunk(count, dim=1)
    return [(weight, -weight @ own) for weight, own in zip(maps, mean.chunk(count), strict=True)]


def _phantom_windows(design: Design) -> Iterator[Tensor]:
    """Each as near to the middle of its gland as the scan allows."""
    with tempfile.TemporaryDirectory() as folder:
        for case in load_dataset(write_phantoms(Path(folder), _PHANTOMS)):
            images = read_study(case, list_series)
            taken, window = design.intake(images.scans, adc_factor=1), np.array(design.intake.window)
            middle = taken.grid.to_indices(
                images.gland.grid.to_lps(ndimage.center_of_mass(images.gland.array))
            )
            start = np.clip((middle - window / 2).round().astype(int), 0, taken.grid.shape - window)
            yield torch.from_numpy(taken.array[None, :, *map(slice, start, start + window)]).float()
