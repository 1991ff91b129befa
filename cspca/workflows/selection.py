"""Scoring the tune set, and keeping the epoch that does best on it."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator
from scipy import special

from analysis import metrics
from analysis.calibration import tuned_threshold
from analysis.masks import mask_dice
from analysis.verdict import EVEN_ODDS, Decision, Verdict
from cspca.networks import Backbone
from cspca.workflows import ranks
from cspca.workflows.inferer import lesion_maps
from cspca.workflows.settings import number_between

_SAMPLES_OF_A_CLASS = 2
_MOST_EXTREME_LOG_ODDS = 15
"""Beyond this, a probability in float32 is 0 or 1."""


class ScoreTuneSet:
    """An evaluator's handler. It leaves metrics in the state, beside each case's score.

    With a null `threshold`, the model gets its own, at which about `sensitivity` of the cancers are flagged.
    """

    def __init__(self, threshold: float | None, min_volume_mm3: float, sensitivity: float = 0.9) -> None:
        self.threshold = None if threshold is None else number_between("threshold", threshold, 0, 1)
        self.sensitivity = number_between("sensitivity", sensitivity, 0, 1)
        self.min_volume_mm3 = min_volume_mm3
        self.rows: list[dict[str, float]] = []
        self.samples: dict[int, dict[str, Verdict]] = {1: {}, 0: {}}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self.rows.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._score_study)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _score_study(self, engine: Any) -> None:
        item = engine.state.batch
        study, within_mm = item["study"], item["preparation"].findings_within_mm
        decision = Decision(self.threshold or EVEN_ODDS, self.min_volume_mm3, within_mm)
        verdicts = [decision(values, study) for values in lesion_maps(engine.state.output["pred"])]
        scores = [verdict.score for verdict in verdicts]
        row = {"label": item["prepared"].label, "dice": np.nan}
        if study.lesion is not None and study.lesion.any():
            row["dice"] = mask_dice(verdicts[0].log_odds > decision.cut, study.lesion > 0)
        samples, case_id = self.samples[row["label"]], item["prepared"].case.case_id
        if case_id in samples or len(samples) < _SAMPLES_OF_A_CLASS:
            samples[case_id] = verdicts[0]
        self.rows.append(row | dict(zip(("score", "bare_score"), scores, strict=False)))

    def _summarise(self, engine: Any) -> None:
        table = pd.DataFrame(ranks.gather_shares(self.rows))
        cancer = table["label"] == 1
        threshold = self.threshold or self._own_threshold(table["score"], cancer)
        flagged = table["score"] > special.logit(threshold or EVEN_ODDS)
        found = {  # NaN where the tune set lacks the class.
            "dice": float(table["dice"].mean()),
            "auroc": metrics.auroc(table["score"], cancer) if cancer.nunique() == 2 else np.nan,
            "threshold": threshold or np.nan,
            "sensitivity": float(flagged[cancer].mean()),
            "specificity": float((~flagged)[~cancer].mean()),
        }
        engine.state.metrics = found | {"detection": float(pd.Series(found)[["dice", "auroc"]].mean())}
        engine.state.metric_details["scores"] = table.drop(columns="dice").to_dict("list")
        engine.state.metric_details["samples"] = self.samples[1] | self.samples[0]

    def _own_threshold(self, scores: pd.Series, cancer: pd.Series) -> float | None:
        if (level := tuned_threshold(scores, cancer, self.sensitivity)) is None:
            return None
        return float(special.expit(np.clip(level, -_MOST_EXTREME_LOG_ODDS, _MOST_EXTREME_LOG_ODDS)))


def _learned(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A copy of what training changes: all of a backbone, running statistics too, or a head's parameters."""
    state = network.state_dict(keep_vars=True)
    whole = isinstance(network, Backbone)
    return {
        name: tensor.detach().cpu().clone() for name, tensor in state.items() if whole or tensor.requires_grad
    }


class Selection:
    """Runs the tune set on request, and holds the learned tensors of the best epoch so far."""

    def __init__(self, evaluator: SupervisedEvaluator) -> None:
        self.evaluator = evaluator
        self.history: dict[int, dict[str, float]] = {}
        self.case_scores: dict[int, list[float]] = {}
        self.epoch = 0
        self.scores: dict[str, list[float]] = {}
        self.parameters: dict[str, torch.Tensor] = {}

    def consider(self, epoch: int) -> None:
        self._evaluate()
        self.history[epoch] = self.evaluator.state.metrics
        self.case_scores[epoch] = self.evaluator.state.metric_details["scores"]["score"]
        if not self.parameters or self.is_better(self.history[epoch], self.history[self.epoch]):
            self.epoch, self.scores = epoch, self.evaluator.state.metric_details["scores"]
            self.parameters = _learned(self.evaluator.network)

    @property
    def threshold(self) -> float | None:
        """That of the kept epoch, unless the tune set is too small to give one."""
        return None if np.isnan(threshold := self.history[self.epoch].get("threshold", np.nan)) else threshold

    def _evaluate(self) -> None:
        ranks.share_buffers(self.evaluator.network)
        if self.evaluator.state.epoch_length:
            self.evaluator.run()
        else:  # MONAI skips a rank whose share is empty, but it must still gather the others' scores.
            self.evaluator.fire_event(Events.EPOCH_COMPLETED)

    def is_better(self, candidate: dict[str, float], best: dict[str, float]) -> bool:
        raise NotImplementedError

    def verdict(self) -> str:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("history", "case_scores", "epoch", "scores", "parameters")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class BestDetection(Selection):
    """The backbone's rule: the best mean of case AUROC and Dice. Dice alone never sees a negative case."""

    def is_better(self, candidate: dict[str, float], best: dict[str, float]) -> bool:
        # The later epoch wins a tie, and also when the tune set defines neither metric.
        return not candidate["detection"] < best["detection"]

    def verdict(self) -> str:
        kept = self.history[self.epoch]
        if np.isnan(kept["detection"]):
            return f"The tune set has no cancer to choose by, so the last epoch ({self.epoch}) is kept."
        shown = (f"{name} {kept[name]:.3f}" for name in ("auroc", "dice") if not np.isnan(kept[name]))
        return f"Kept epoch {self.epoch}. On the tune set, which chose it: {', '.join(shown)}."


class HeadSelection(Selection):
    """Epoch 0 is the untrained head, which is the backbone itself, or `start_from`."""

    def __init__(
        self, evaluator: SupervisedEvaluator, sensitivity_loss: float, start_from: object = None
    ) -> None:
        super().__init__(evaluator)
        self.fine_tuning = start_from is not None
        self.sensitivity_loss = sensitivity_loss


class MostSpecific(HeadSelection):
    """The paper's rule: the most specific epoch that holds sensitivity at the threshold."""

    def _holds_sensitivity(self, candidate: dict[str, float]) -> bool:
        return round(self.history[0]["sensitivity"] - candidate["sensitivity"], 9) <= self.sensitivity_loss

    def is_better(self, candidate: dict[str, float], best: dict[str, float]) -> bool:
        return self._holds_sensitivity(candidate) and candidate["specificity"] > best["specificity"]

    def verdict(self) -> str:
        if self.epoch == 0:
            cause = "no epoch was shown to raise specificity on the tune set while holding sensitivity"
            if self.fine_tuning:
                return f"The head is unchanged: {cause}."
            return f"The untrained head is kept: {cause}. This bundle gives exactly the backbone's output."
        bare, kept = self.history[0], self.history[self.epoch]
        changes = (f"{name} {bare[name]:.3f} -> {kept[name]:.3f}" for name in ("specificity", "sensitivity"))
        return f"Kept epoch {self.epoch}. On the tune set, which chose it: {', '.join(changes)}."
