"""What `multi_gpu_train.json` puts in place of a training config's parts."""

import io
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import cycle, islice
from typing import Any

import torch
from monai.data import DataLoader, Dataset
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import RandomSampler, Sampler, SequentialSampler

from cspca.workflows import hard_cases, ranks
from cspca.workflows.loading import loader
from cspca.workflows.settings import flag

logger = logging.getLogger(__name__)


class ShareOfEpoch(Sampler[int]):
    """Deals out rank 0's draw. Every rank must take as many steps, so the draw's start fills the last one."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / ranks.count())

    def __iter__(self) -> Iterator[int]:
        order = ranks.once(list)(self.sampler)
        yield from islice(cycle(order), ranks.rank(), len(self) * ranks.count(), ranks.count())


def training_loader(
    dataset: Dataset, shuffle: bool = False, sampler: Any = None, **settings: Any
) -> DataLoader:
    """A loader of this rank's share of each epoch."""
    if sampler is None:
        sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
    return loader(dataset, sampler=ShareOfEpoch(sampler), **settings)


def tune_loader(dataset: Dataset, **settings: Any) -> DataLoader:
    """A loader of this rank's share of the tune set, with no study repeated."""
    return loader(dataset, sampler=ranks.share(len(dataset)), **settings)


def parallel(network: nn.Module, find_unused_parameters: Any) -> nn.Module:
    """For the trainer alone. Tuning and saving use `network` itself, whose names have no `module.`."""
    ranks.wait()  # Building this waits for the other ranks too, but only for minutes.
    # A 1x1x1 kernel's strides differ only along axes of length one, and torch warns of the first alone.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    # Buffers are shared before tuning. At each forward pass, ranks would have to make equally many.
    syncing = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"
    settings = {
        syncing: False,
        "find_unused_parameters": flag("find_unused_parameters", find_unused_parameters),
    }
    wrapper = DistributedDataParallel(network, **settings)  # type: ignore[arg-type]
    return ranks.until_leaving(wrapper)


def find_hard_cases(dataset: Dataset, **search: Any) -> list[int]:
    """Each rank searches its share, and all get the indices that any has found."""
    share = ranks.share(len(dataset))
    with _quiet_about_a_share():
        found = hard_cases.find_hard_cases(
            Dataset([dataset.data[i] for i in share], dataset.transform), **search
        )
    hard = sorted(index for part in ranks.gather([share[place] for place in found]) for index in part)
    logger.info("%d of %d training examples are hard cases.", len(hard), len(dataset))
    return hard


@contextmanager
def _quiet_about_a_share() -> Iterator[None]:
    """Its count would pass for the whole cohort's, and one progress bar is enough."""
    hard_cases.logger.disabled = True
    try:
        with redirect_stderr(io.StringIO() if ranks.rank() else sys.stderr):
            yield
    finally:
        hard_cases.logger.disabled = False
