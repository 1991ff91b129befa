"""Loading studies in worker processes, which a GPU needs."""

import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from monai.data import DataLoader, Dataset, list_data_collate
from torch.utils.data import RandomSampler, SequentialSampler

_SHARED_MEMORY = Path("/dev/shm")
_SHARED_BYTES_FOR_A_WORKER = 256 * 2**20


def loader(
    dataset: Dataset,
    num_workers: int = 0,
    shuffle: bool = False,
    sampler: Any = None,
    collate_fn: Callable[[Any], Any] = list_data_collate,
    **settings: Any,
) -> DataLoader:
    """MONAI's loader. Workers last the whole run, and any number of them draws the same samples."""
    if sampler is None:
        sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
    if not num_workers:
        return DataLoader(dataset, sampler=sampler, collate_fn=collate_fn, **settings)
    # Its own generator, as it would otherwise draw from the epoch's when it first starts its workers.
    settings |= {"sampler": _WithSeeds(sampler), "persistent_workers": True, "generator": torch.Generator()}
    free = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else float("inf")
    kind = DataLoader if free > num_workers * _SHARED_BYTES_FOR_A_WORKER else _ThroughPipes
    return kind(_Seeded(dataset), num_workers, collate_fn=collate_fn, **settings)


class _WithSeeds:
    """Workers never see the epoch's seed, so each index brings its own."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        indices = list(self.sampler)
        yield from zip(indices, torch.randint(2**32 - 1, (len(indices),)).tolist(), strict=True)


class _Seeded(Dataset):
    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset.data, dataset.transform)
        self.dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        self.transform.set_random_state(index[1])
        return self.dataset[index[0]]


class _ThroughPipes(DataLoader):
    """Tensors would leave a worker through shared memory, of which Docker gives 64 MB. Bytes do not."""

    def __init__(self, *arguments: Any, collate_fn: Callable[[Any], Any], **settings: Any) -> None:
        super().__init__(*arguments, collate_fn=pickle.dumps, **settings)
        self.collate = collate_fn

    def __iter__(self) -> Any:
        return (self.collate(pickle.loads(samples)) for samples in super().__iter__())
