import os

import pytest
import torch
from monai.data import Dataset
from monai.transforms import Compose, Lambdad, RandGaussianNoised

from cspca.workflows import loading


def process(_value):
    return os.getpid()


def epochs(seeds, workers):
    data = [{"image": torch.full((1, 4, 4), float(number)), "process": 0} for number in range(6)]
    transform = Compose([RandGaussianNoised("image", prob=1), Lambdad("process", process, track_meta=False)])
    batches = loading.loader(Dataset(data, transform), workers, shuffle=True, batch_size=2)
    for seed in seeds:
        torch.manual_seed(seed)
        yield list(batches)


def images(epoch):
    return torch.cat([batch["image"] for batch in epoch])


@pytest.mark.parametrize("wanted_bytes", [0, 2**60], ids=["shared memory", "pipes"])
def test_workers_stay_and_an_epoch_depends_on_its_seed_alone(monkeypatch, wanted_bytes):
    monkeypatch.setattr(loading, "_SHARED_BYTES_FOR_A_WORKER", wanted_bytes)
    first, second = epochs([1, 2], workers=2)
    (resumed,) = epochs([2], workers=1)
    assert torch.equal(images(second), images(resumed))
    assert len({value.item() for value in torch.cat([images(first), images(second)])[:, 0, 0, 0]}) == 12
    assert len({int(pid) for batch in first + second for pid in batch["process"]} - {os.getpid()}) == 2
    assert all(batch["image"].is_shared() == (not wanted_bytes) for batch in first)
