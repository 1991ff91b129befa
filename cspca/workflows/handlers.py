"""The trainer's handlers that MONAI lacks."""

import logging
import math
import time
from operator import itemgetter
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from ignite.engine import Engine, Events
from monai.engines.utils import IterationEvents
from monai.handlers import TensorBoardStatsHandler
from monai.transforms import Compose
from torch.optim import Optimizer, lr_scheduler
from tqdm import tqdm

from analysis.errors import InputError
from analysis.files import write_table, written_whole
from analysis.optional import require_extra
from cspca.workflows import ranks
from cspca.workflows.selection import Selection
from cspca.workflows.settings import flag

_IN_THE_BAR = ("loss", "tune_auroc", "tune_loss")
_SECONDS_BETWEEN_PICTURES = 60

logger = logging.getLogger(__name__)


def warm_up_and_decay(
    optimizer: Optimizer, steps_per_epoch: int, epochs: int, warmup_epochs: float, decay_power: float
) -> lr_scheduler.LRScheduler:
    """A schedule per step. Both parts scale the current rate, so a plateau scheduler can act beside them."""
    warmup_steps = max(1, round(warmup_epochs * steps_per_epoch))
    return lr_scheduler.ChainedScheduler(
        [
            lr_scheduler.LinearLR(optimizer, start_factor=1 / warmup_steps, total_iters=warmup_steps - 1),
            lr_scheduler.PolynomialLR(optimizer, total_iters=epochs * steps_per_epoch, power=decay_power),
        ]
    )


class SeedEachEpoch:
    """An epoch's order and augmentation depend on its number, so a resumed run repeats an unbroken one."""

    def __init__(self, seed: int, transform: Compose) -> None:
        self.seed = seed
        self.transform = transform

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, engine: Engine) -> None:
        seed = (hash((self.seed, engine.state.epoch)) + ranks.rank()) % 2**32
        torch.manual_seed(seed)
        self.transform.set_random_state(seed)


class ClipGradients:
    """Limits the gradients' total norm between the backward pass and the optimiser's step."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        done = (engine.state.iteration - 1) % engine.state.epoch_length + 1
        if done % engine.accumulation_steps and done < engine.state.epoch_length:
            return  # MONAI steps only once it has summed these.
        if engine.scaler is not None:
            engine.scaler.unscale_(engine.optimizer)
        torch.nn.utils.clip_grad_norm_(engine.network.parameters(), self.max_norm, foreach=True)


class Tune:
    """Offers every `interval`th epoch to the selection, and the last, which MONAI's handler would miss."""

    def __init__(self, selection: Selection, interval: int) -> None:
        self.selection = selection
        self.interval = interval

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        if engine.state.epoch % self.interval == 0 or engine.state.epoch == engine.state.max_epochs:
            self.selection.consider(engine.state.epoch)


class TrainingLog:
    """One progress bar over all epochs, `metrics.csv` with a row for each, and pictures.

    The row is also the trainer's `state.metrics`, for MONAI's handlers to log. A NaN loss stops training.
    """

    def __init__(self, output_dir: Path, selection: Selection) -> None:
        self.path = output_dir / "metrics.csv"
        self.selection = selection
        self.losses: list[float] = []
        self.bar: tqdm | None = None
        self.drawn_at = time.monotonic()

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._epoch)
        engine.add_event_handler(Events.COMPLETED, self._close)

    def _close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def _step(self, engine: Any) -> None:
        state = engine.state
        loss = state.output["loss"].item()
        if not math.isfinite(loss):
            raise InputError(f"the loss became {loss} in epoch {state.epoch}; try a lower --learning_rate")
        self.losses.append(loss)
        if ranks.rank():
            return
        if self.bar is None:
            total = state.max_epochs * state.epoch_length
            self.bar = tqdm(total=total, initial=state.iteration - 1, unit="step", smoothing=0, mininterval=1)
        self.bar.set_description(f"Epoch {state.epoch}/{state.max_epochs}", refresh=False)
        self.bar.update()

    def _epoch(self, engine: Any) -> None:
        losses = ranks.gather_shares(self.losses.copy())
        self.losses.clear()
        if ranks.rank():
            return
        means = engine.state.metric_details.setdefault("epochs", {})
        means[engine.state.epoch] = {
            "loss": sum(losses) / len(losses),
            "learning_rate": engine.optimizer.param_groups[0]["lr"],
        }
        tuned = pd.DataFrame(self.selection.history).T.add_prefix("tune_")
        table = pd.DataFrame(means).T.join(tuned, how="outer")
        write_table(self.path, table.reset_index(names="epoch"))
        engine.state.metrics = table.iloc[-1].dropna().to_dict()
        assert self.bar is not None
        shown = {name: value for name, value in engine.state.metrics.items() if name in _IN_THE_BAR}
        self.bar.set_postfix(shown, refresh=False)
        is_due = time.monotonic() > self.drawn_at + _SECONDS_BETWEEN_PICTURES
        if is_due or engine.state.epoch == engine.state.max_epochs:
            self._draw(table)

    def _draw(self, table: pd.DataFrame) -> None:
        from cspca.results.training_pictures import draw_curves, draw_samples  # Slow to import.

        draw_curves(self.path.with_name("curves.png"), table)
        if samples := self.selection.evaluator.state.metric_details.get("samples"):
            draw_samples(self.path.with_name("samples.png"), samples, max(self.selection.history))
        self.drawn_at = time.monotonic()


def tensorboard(enabled: Any, output_dir: Path) -> Any:
    """MONAI's handler, on the one rank that logs; else nothing."""
    if not flag("tensorboard", enabled) or ranks.rank():
        return None
    require_extra("tracking", "--tensorboard", "tensorboard")
    log_dir = str(output_dir / "tensorboard")
    return TensorBoardStatsHandler(log_dir=log_dir, tag_name="step_loss", output_transform=itemgetter("loss"))


class Resume:
    """Saves the state of `parts` after each epoch, and takes up from there at the start."""

    def __init__(self, path: Path, parts: dict[str, Any]) -> None:
        self.path = path
        self.parts = parts

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._load)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    @ranks.once
    def _save(self, engine: Any) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"epoch": engine.state.epoch, "log": engine.state.metric_details}
        with written_whole(self.path) as scratch, scratch.open("wb") as file:
            torch.save(state, file)  # Given a path, it would not say why a write failed.

    def _load(self, engine: Any) -> None:
        if not self.path.exists():
            return
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise InputError(
                f"{self.path}: this checkpoint is damaged; move it away to start again"
            ) from error
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        engine.state.epoch = state["epoch"]
        engine.state.iteration = state["epoch"] * engine.state.epoch_length
        engine.state.metric_details = state["log"]
        logger.info("Resuming after epoch %d from %s", engine.state.epoch, self.path)
