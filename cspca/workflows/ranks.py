"""The processes that `torchrun` starts. Unless `join` was called there is one, and nothing here waits."""

import logging
import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

import torch
from torch import distributed, nn

from analysis.errors import InputError
from cspca.networks.devices import check_device

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_PATIENCE = timedelta(days=30)
_LOST_PEER = re.compile(r"(closed|reset) by peer|Broken pipe")
# All but gradients and buffers goes through this gloo group, where a rank can wait for hours of preparation.
_group: ContextVar[distributed.ProcessGroup | None] = ContextVar("group", default=None)
_wrappers: WeakSet[nn.Module] = WeakSet()


def launched() -> int:
    """How many processes `torchrun` has started."""
    return int(os.environ["WORLD_SIZE"]) if distributed.is_torchelastic_launched() else 0


def local_device() -> torch.device:
    """This process's own GPU, or the CPU where there is none."""
    return torch.device("cuda", _local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def _local_rank() -> int:
    if "LOCAL_RANK" not in os.environ:
        raise InputError(
            "multi_gpu_train.json needs `torchrun --nproc_per_node N -m monai.bundle run ...`. "
            "To train in one process, leave it out of --config_file"
        )
    return int(os.environ["LOCAL_RANK"])


def join(device: str | torch.device) -> None:
    """Open the process group, once `device` is shown to work. Only rank 0 goes on logging."""
    if _group.get() is not None:  # A workflow may be initialised more than once.
        return
    device, local = torch.device(device), _local_rank()
    if device.type == "cuda":
        if device.index not in (None, local) or local >= torch.cuda.device_count():
            raise InputError(
                f"each process needs a GPU of its own, and process {local} cannot have {device}. Choose GPUs "
                f"with CUDA_VISIBLE_DEVICES, and start at most {torch.cuda.device_count()} processes"
            )
        torch.cuda.set_device(local)
    check_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _group.set(distributed.new_group(backend="gloo", timeout=_PATIENCE))
    if rank():
        logging.disable(logging.WARNING)


def until_leaving(wrapper: nn.Module) -> nn.Module:
    """Note a `DistributedDataParallel`, which would otherwise keep the group alive after `leave`."""
    _wrappers.add(wrapper)
    return wrapper


def leave() -> None:
    """End the group's threads too. One that frees a tensor while Python exits aborts the process."""
    wait()
    if rank():
        logging.disable(logging.NOTSET)
    _group.set(None)
    for wrapper in _wrappers:
        del wrapper.reducer, wrapper.logger, wrapper.process_group
    _wrappers.clear()
    distributed.destroy_process_group()


def rank() -> int:
    """This process's number, from 0."""
    return 0 if _group.get() is None else distributed.get_rank()


def count() -> int:
    """How many processes have joined; 1 without a group."""
    return 1 if _group.get() is None else distributed.get_world_size()


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value, group=_group.get())
    return values


def wait() -> None:
    """Return once every rank has come here."""
    gather(None)


def share(size: int) -> range:
    """This rank's indices. Each index is in one share, so a share may be shorter than another, or empty."""
    return range(rank(), size, count())


def gather_shares(values: list[Value]) -> list[Value]:
    """From a value for each index of this rank's `share`, the values of all indices in order."""
    shares = gather(values)
    return [shares[index % count()][index // count()] for index in range(sum(map(len, shares)))]


def once(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Rank 0 calls `function` as if it were the only process. The others wait, and get its result."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        wait()  # Another rank may still be reading what this changes.
        result: Any = None
        if rank() == 0:
            joined = _group.set(None)
            try:
                result = function(*args, **kwargs)
            finally:
                _group.reset(joined)
        return gather(result)[0]

    return call


def share_buffers(network: nn.Module) -> None:
    """Gradients keep parameters equal, but not running statistics. Rank 0's are the ones that are saved."""
    for buffer in network.buffers() if count() > 1 else ():
        distributed.broadcast(buffer, src=0)


def lost_another(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's failure."""
    return count() > 1 and isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
