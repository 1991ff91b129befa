"""Runs inside each process of a torchrun test, and writes down what that process did."""

import atexit
import os
from pathlib import Path

import torch
from ignite.engine import Events

from analysis.errors import InputError
from cspca.networks.base import weights_digest
from cspca.workflows import demo


def shrink_demo():
    demo.DEMO_STUDIES = 10


def watch(trainer, evaluator, hard_cases=None):
    rank = int(os.environ["RANK"])
    seen = {"tuned": [], "draws": [], "hard_cases": hard_cases}

    @evaluator.on(Events.ITERATION_COMPLETED)
    def note_study():
        seen["tuned"].append((trainer.state.epoch, evaluator.state.batch["prepared"].case.case_id))

    @trainer.on(Events.EPOCH_STARTED)
    def note_randomness():
        seen["draws"] += [
            torch.initial_seed(),
            trainer.data_loader.dataset.transform.R.get_state()[1][0].item(),
        ]
        if os.environ.get("FAIL_IN") == f"rank {rank}, epoch {trainer.state.epoch}":
            raise InputError("scan.nii.gz: the disk has gone")

    @trainer.on(Events.ITERATION_COMPLETED)
    def keep_a_running_statistic():
        evaluator.network.register_buffer("statistic", torch.tensor([rank + 5.0]), persistent=False)

    @trainer.on(Events.COMPLETED)
    def write():
        seen["statistic"] = evaluator.network.statistic.item()
        seen["weights"] = weights_digest(evaluator.network.state_dict())
        torch.save(seen, Path(f"rank{rank}.pth"))

    @atexit.register
    def note_threads():
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        Path(f"threads{rank}.txt").write_text("".join(names))
