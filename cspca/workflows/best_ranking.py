"""Choosing a head by how it ranks cases, which moving the threshold cannot imitate."""

from collections.abc import Sequence

import numpy as np
from monai.engines import SupervisedEvaluator

from analysis.errors import InputError
from analysis.metrics import auroc_placements
from cspca.workflows.selection import HeadSelection, MostSpecific, Selection

_STANDARD_ERRORS = 2
"""What one patient alone contributes to a difference is never more than one standard error of it."""


def choose_head(
    rule: str, evaluator: SupervisedEvaluator, sensitivity_loss: float, start_from: object = None
) -> Selection:
    """The selection that a recipe's `rule` names."""
    rules = {"best_ranking": BestRanking, "most_specific": MostSpecific}
    if rule not in rules:
        raise InputError(f"a recipe's selection must be one of {', '.join(rules)}, not {rule!r}")
    return rules[rule](evaluator, sensitivity_loss, start_from)


def ranks_worse(
    scores: Sequence[float], others: Sequence[float], labels: Sequence[float], tolerance: float
) -> bool:
    """Whether the AUROC of `scores` is lower by more than `tolerance` and two of DeLong's standard errors."""
    classes = zip(auroc_placements(scores, labels), auroc_placements(others, labels), strict=True)
    changes = [ours - theirs for ours, theirs in classes]
    if min(map(len, changes)) < 2:
        return False
    error = np.sqrt(sum(change.var(ddof=1) / len(change) for change in changes))
    return bool(changes[0].mean() + _STANDARD_ERRORS * error < -tolerance)


class BestRanking(HeadSelection):
    """The latest epoch that the tune set does not show to rank cases worse than its best one.

    AUROC is the mean specificity over all matched sensitivities, and the mean sensitivity over all matched
    specificities, of which `sensitivity_loss` may be lost.
    """

    def is_better(self, candidate: dict[str, float], best: dict[str, float]) -> bool:
        # A head in use is replaced only by one that does better.
        if self.fine_tuning and not candidate["auroc"] > self.history[0]["auroc"]:
            return False
        if np.isnan(candidate["auroc"]):
            return True
        leader = max(self.history, key=lambda epoch: self.history[epoch]["auroc"])
        latest = self.evaluator.state.metric_details["scores"]
        return not ranks_worse(
            latest["score"], self.case_scores[leader], latest["label"], self.sensitivity_loss
        )

    def verdict(self) -> str:
        if self.epoch == 0 and self.fine_tuning:
            return "The head is unchanged: no epoch ranked the tune set's cases better."
        if self.epoch == 0:
            return "The untrained head is kept: every epoch ranked the tune set's cases clearly worse."
        before, after = self.history[0]["auroc"], self.history[self.epoch]["auroc"]
        if np.isnan(after):
            return f"The tune set lacks a class to choose by, so the last epoch ({self.epoch}) is kept."
        return f"Kept epoch {self.epoch}. On the tune set, which chose it: AUROC {before:.3f} -> {after:.3f}."
