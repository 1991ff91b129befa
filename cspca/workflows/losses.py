"""The training objectives. All leave padding out."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from monai.losses import DiceLoss, FocalLoss
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional as F

from analysis.decision import min_voxels
from analysis.errors import InputError
from analysis.regions import lesions
from cspca.networks.base import plain
from cspca.workflows.inferer import log_odds
from cspca.workflows.transforms import PADDING

_SURE_BACKGROUND = 20.0


def _truth(label: Tensor) -> tuple[Tensor, Tensor]:
    """The share of lesion in each voxel, and whether it was scanned. A transform may have blurred both."""
    label = plain(label).float()
    return label.clamp(min=0), label > PADDING / 2


def _scanned_voxels(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The whole batch's log-odds and truth as one flat sample."""
    lesion, scanned = _truth(label)
    return log_odds(logits)[scanned][None, None], lesion[scanned][None, None]


def _residual_penalty(logits: Tensor, label: Tensor) -> Tensor:
    refined, bare = logits.chunk(2, dim=1)
    return (refined - bare).square().mean(1, keepdim=True)[_truth(label)[1]].mean()


def _over_levels(
    loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor | list[Tensor], label: Tensor
) -> Tensor:
    """Of a list of logits from fine to coarse, each counts half as much as the one before."""
    finest, *coarser = [logits] if isinstance(logits, Tensor) else logits
    total = loss(finest, label)
    for level, coarse in enumerate(coarser, start=1):
        total = total + loss(coarse, F.adaptive_max_pool3d(label.float(), coarse.shape[2:])) / 2**level
    return total


class BackboneLoss(nn.Module):
    """Soft Dice over the whole batch, plus `voxel_weight` times the focal loss."""

    def __init__(self, gamma: float, lesion_weight: float, voxel_weight: float = 1) -> None:
        super().__init__()
        self.dice = DiceLoss(sigmoid=True)
        self.focal = FocalLoss(gamma=gamma, alpha=lesion_weight)
        self.voxel_weight = voxel_weight

    def forward(self, logits: Tensor | list[Tensor], label: Tensor) -> Tensor:
        return _over_levels(self._of_level, logits, label)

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
        fields = [self._of_field(*pair) for pair in zip(log_odds(logits)[:, 0], label[:, 0], strict=True)]
        return torch.stack(fields).mean() + self.residual_weight * _residual_penalty(logits, label)

    def _of_field(self, values: Tensor, label: Tensor) -> Tensor:
        share, inside = _truth(label)
        lesion, scanned = share.cpu().numpy() > 0.5, inside.cpu().numpy()
        near = ndimage.maximum_filter(lesion, self.rim_box) & scanned if lesion.any() else lesion
        loss = values.new_zeros(())
        if (elsewhere := scanned & ~near).any():
            # The mean of as many voxels as make a detection is never below the score that they would give.
            loss = loss + self._hinge(_mean_of_highest(values[elsewhere], self.min_size))
        if found := lesions(lesion):
            voxels = (values[region.box][torch.from_numpy(region.mask)] for region in found)
            scores = [_mean_of_highest(in_lesion, max(1, len(in_lesion) // 2)) for in_lesion in voxels]
            loss = loss + self.lesion_weight * self._hinge(self.margin - torch.stack(scores)).mean()
            outline = (volume[torch.from_numpy(near)][None, None].float() for volume in (values, share))
            loss = loss + self.dice_weight * self.dice(*outline)
        return loss

    def _hinge(self, excess: Tensor) -> Tensor:
        """max(0, excess), rounded over about `softness` so that cases near the margin count too."""
        return F.softplus(excess, beta=1 / self.softness)


class SegmentationLoss(nn.Module):
    """Gives any loss for two classes what MONAI's expect: two logits, and a label with no padding in it.

    Padding becomes background that is already predicted with certainty, so it adds no gradient.
    """

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss
        parts = [vars(part) for part in loss.modules()]
        self.takes_indices = any(part.get("to_onehot_y") for part in parts)
        if any(
            part.get("softmax") is False and not (part.get("sigmoid") or part.get("other_act"))
            for part in parts
        ):
            raise InputError(
                f'{type(loss).__name__} would take logits for probabilities; give it "softmax": true'
            )

    def forward(self, logits: Tensor | list[Tensor], label: Tensor) -> Tensor:
        return _over_levels(self._of_level, logits, label)

    def _of_level(self, logits: Tensor, label: Tensor) -> Tensor:
        share, scanned = _truth(label)
        background = logits.new_tensor([_SURE_BACKGROUND, -_SURE_BACKGROUND]).view(1, 2, 1, 1, 1)
        lesion = (share > 0.5).float()
        target = lesion if self.takes_indices else torch.cat([1 - lesion, lesion], dim=1)
        return self.loss(torch.where(scanned, logits[:, :2], background), target)


def for_trainer(loss: nn.Module) -> nn.Module:
    """One of ours as it is, and any other as a `SegmentationLoss`."""
    return loss if isinstance(loss, BackboneLoss | RefinementLoss | CaseLevelLoss) else SegmentationLoss(loss)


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
