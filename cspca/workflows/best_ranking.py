"""Choosing a head by how it ranks cases, which moving the threshold cannot imitate."""

from typing import Any

from cspca.workflows.selection import MostSpecific

RESIDUAL_SHARES = (1.0, 0.75, 0.5, 0.25)


class BestRanking(MostSpecific):
    """The best tune AUROC among the epochs that hold sensitivity at the threshold, epoch 0 included.

    An epoch that loses a cancer is offered again with a share of its residual, which lies between that head
    and the backbone. Training itself goes on from the whole residual.
    """

    def consider(self, epoch: int) -> None:
        network: Any = self.evaluator.network
        weight = network.head.output.weight.detach()
        whole = weight.clone()
        for share in RESIDUAL_SHARES:
            weight.copy_(share * whole)  # The last layer has no bias, so this scales the residual.
            super().consider(epoch)
            self.history[epoch] = self.history[epoch] | {"residual_share": share}
            if epoch == 0 or self._holds_sensitivity(self.history[epoch]):
                break
        weight.copy_(whole)

    def is_better(self, candidate: dict[str, float], best: dict[str, float]) -> bool:
        new, old = ((round(each["auroc"], 9), each["specificity"]) for each in (candidate, best))
        return self._holds_sensitivity(candidate) and new > old

    def verdict(self) -> str:
        if self.epoch == 0:
            kept_head = "The head is unchanged" if self.fine_tuning else "The untrained head is kept"
            return f"{kept_head}: no epoch ranked the tune set's cases better while holding sensitivity."
        bare, kept = self.history[0], self.history[self.epoch]
        return (
            f"{super().verdict()} Its AUROC went from {bare['auroc']:.3f} to {kept['auroc']:.3f}, "
            f"with {kept['residual_share']:.0%} of the residual."
        )
