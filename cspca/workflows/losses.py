"""The training objectives. Both leave padding out."""

from monai.losses import DiceLoss, FocalLoss
from torch import Tensor, nn

from cspca.workflows.inferer import log_odds
from cspca.workflows.transforms import PADDING


def _scanned_voxels(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """The whole batch's log-odds and truth as one flat sample."""
    scanned = label != PADDING
    return log_odds(logits)[scanned][None, None], label[scanned][None, None].float()


class BackboneLoss(nn.Module):
    """Soft Dice over the whole batch, plus focal loss."""

    def __init__(self, gamma: float, lesion_weight: float) -> None:
        super().__init__()
        self.dice = DiceLoss(sigmoid=True)
        self.focal = FocalLoss(gamma=gamma, alpha=lesion_weight)

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        voxels = _scanned_voxels(logits, label)
        return self.dice(*voxels) + self.focal(*voxels)


class RefinementLoss(nn.Module):
    """Focal loss plus the mean squared residual. Takes the refined logits followed by the bare ones."""

    def __init__(self, gamma: float, lesion_weight: float, residual_weight: float) -> None:
        super().__init__()
        self.focal = FocalLoss(gamma=gamma, alpha=lesion_weight)
        self.residual_weight = residual_weight

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        refined, bare = logits.chunk(2, dim=1)
        penalty = (refined - bare).square().mean(1, keepdim=True)[label != PADDING].mean()
        return self.focal(*_scanned_voxels(refined, label)) + self.residual_weight * penalty
