"""The training objectives. All leave padding out."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from monai.losses import DiceLoss, FocalLoss
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from analysis.decision import min_voxels
from analysis.errors import InputError
from analysis.regions import lesions
from cspca.workflows.inferer import log_odds
from cspca.workflows.transforms import PADDING


def _scanned_voxels(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The whole batch's log-odds and truth as one flat sample."""
    scanned = label != PADDING
    return log_odds(logits)[scanned][None, None], label[scanned][None, None].float()


def _residual_penalty(logits: Tensor, label: Tensor) -> Tensor:
    refined, bare = logits.chunk(2, dim=1)
    return (refined - bare).square().mean(1, keepdim=True)[label != PADDING].mean()


class BackboneLoss(nn.Module):
    """Soft Dice over the whole batch, plus `voxel_weight` times the focal loss.

    Given a list of logits from fine to coarse, each counts half as much as the one before.
    """

    def __init__(self, gamma: float, lesion_weight: float, voxel_weight: float = 1) -> None:
        super().__init__()
        self.dice = DiceLoss(sigmoid=True)
        self.focal = FocalLoss(gamma=gamma, alpha=lesion_weight)
        self.voxel_weight = voxel_weight

    def forward(self, logits: Tensor | list[Tensor], label: Tensor) -> Tensor:
        finest, *coarser = [logits] if isinstance(logits, Tensor) else logits
        loss = self._of_level(finest, label)
        for level, each in enumerate(coarser, start=1):
            loss = (
                loss + self._of_level(each, F.adaptive_max_pool3d(label.float(), each.shape[2:])) / 2**level
            )
        return loss

    def _of_level(self, logits: Tensor, label: Tensor) -> Tensor:
        voxels = _scanned_voxels(logits, label)
        return self.dice(*voxels) + self.voxel_weight * self.focal(*voxels)


class RefinementLoss(nn.Module):
    """Focal loss plus the mean squared residual. Takes the refined logits followed by the bare ones."""

    def __init__(self, gamma: float, lesion_weight: float, residual_weight: float) -> None:
        super().__init__()
        self.focal = FocalLoss(gamma=gamma, alpha=lesion_weight)
        self.residual_weight = residual_weight

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        focal = self.focal(*_scanned_voxels(logits[:, :2], label))
        return focal + self.residual_weight * _residual_penalty(logits, label)


class CaseLevelLoss(nn.Module):
    """Lifts every lesion above `margin` in log-odds, and sinks the strongest other region below 0.

    Takes the refined logits followed by the bare ones. Voxels within `rim_mm` of a lesion are no false
    positive, since the overspill of a hit flags no healthy man; a Dice term shapes the outline there.
    """

    def __init__(
        self,
        spacing_mm: Sequence[float],
        min_volume_mm3: float,
        margin: float,
        lesion_weight: float,
        softness: float,
        rim_mm: float,
        dice_weight: float,
        residual_weight: float,
    ) -> None:
        super().__init__()
        self.min_size = min_voxels(math.prod(spacing_mm), min_volume_mm3)
        self.rim_box = [2 * math.ceil(rim_mm / mm) + 1 for mm in spacing_mm]
        self.margin = margin
        self.lesion_weight = lesion_weight
        self.softness = softness
        self.dice = DiceLoss(sigmoid=True)
        self.dice_weight = dice_weight
        self.residual_weight = residual_weight

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        fields = [self._of_field(*each) for each in zip(log_odds(logits)[:, 0], label[:, 0], strict=True)]
        return torch.stack(fields).mean() + self.residual_weight * _residual_penalty(logits, label)

    def _of_field(self, values: Tensor, label: Tensor) -> Tensor:
        truth = label.cpu().numpy()
        lesion, scanned = truth > 0, truth != PADDING
        near = ndimage.maximum_filter(lesion, self.rim_box) & scanned if lesion.any() else lesion
        loss = values.new_zeros(())
        if (elsewhere := scanned & ~near).any():
            # The mean of as many voxels as make a detection is never below the score that they would give.
            loss = loss + self._hinge(_mean_of_highest(values[elsewhere], self.min_size))
        if found := lesions(lesion):
            voxels = (values[each.box][torch.from_numpy(each.mask)] for each in found)
            scores = [_mean_of_highest(each, max(1, len(each) // 2)) for each in voxels]
            loss = loss + self.lesion_weight * self._hinge(self.margin - torch.stack(scores)).mean()
            outline = (each[torch.from_numpy(near)][None, None].float() for each in (values, label))
            loss = loss + self.dice_weight * self.dice(*outline)
        return loss

    def _hinge(self, excess: Tensor) -> Tensor:
        """max(0, excess), rounded over about `softness` so that cases near the margin count too."""
        return F.softplus(excess, beta=1 / self.softness)


def head_loss(
    objective: str,
    terms: dict[str, dict[str, float]],
    spacing_mm: Sequence[float],
    min_volume_mm3: float,
    **overrides: float,
) -> nn.Module:
    """The loss of the "voxel" or the "case_level" objective, with its `terms` under the `overrides`."""
    losses = {"voxel": RefinementLoss, "case_level": partial(CaseLevelLoss, spacing_mm, min_volume_mm3)}
    if objective not in losses:
        raise InputError(f"--objective must be one of {', '.join(losses)}, not {objective!r}")
    settings = terms[objective] | overrides
    if unknown := overrides.keys() - terms[objective].keys() - {"residual_weight"}:
        raise InputError(
            f"--loss#{min(unknown)} is no term of the {objective} objective, which has "
            f"{', '.join(terms[objective])}. Choose another with --objective or --recipe"
        )
    return losses[objective](**settings)  # type: ignore[operator]


def _mean_of_highest(values: Tensor, count: int) -> Tensor:
    return values.topk(min(count, len(values))).values.mean()
