"""A frozen backbone's features, computed once per field and kept on disk within a budget."""

import hashlib
import os
import shutil
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from analysis.files import write_text, written_whole
from cspca.networks import Backbone, Features

_SECONDS_BETWEEN_TRIES = 60
_SHARE_FREED_AT_ONCE = 0.05


class FeatureCache:
    """Entries are memory-mapped, so the only memory they take is the system's own reclaimable page cache.

    The folder never grows past `budget_gb`, nor takes more than half of the free disk, however many
    processes share it. Entries of backbones that nobody is using give way, oldest first; fields that still
    do not fit are computed each time. So are all on a GPU, which computes them faster than a disk reads.
    """

    def __init__(self, cache_dir: Path, backbone_sha256: str, budget_gb: float) -> None:
        self.root, self.locks = cache_dir / "features", cache_dir / "feature_locks"
        for folder in (self.root, self.locks):
            folder.mkdir(parents=True, exist_ok=True)
        self.tally = self.locks / "bytes_used"
        self.prefix = backbone_sha256[:16]
        self.budget = budget_gb * 1e9
        self.next_try = -float("inf")
        # Held for as long as this object lives. The system frees it if the process dies.
        claim = FileLock(self.locks / f"{self.prefix}-{uuid.uuid4().hex}.claim", thread_local=False)
        with self._folder_lock():
            claim.acquire()
            self.tally.unlink(missing_ok=True)  # Each job counts afresh once, whatever has happened since.
        weakref.finalize(self, claim.release)

    def __call__(self, backbone: Backbone, image: Tensor) -> Features:
        if not image.is_cpu:
            return backbone.features(image)
        samples = [self._stored_or_computed(backbone, sample) for sample in image.split(1)]
        logits, *decoder = (
            parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*samples, strict=True)
        )
        return Features(logits, *(level.to(_working_dtype()) for level in decoder))

    def _stored_or_computed(self, backbone: Backbone, sample: Tensor) -> list[Tensor]:
        dtype = _working_dtype()
        key = hashlib.sha256(f"{dtype}{tuple(sample.shape)}".encode())
        key.update(sample.contiguous().numpy().data)
        path = self.root / f"{self.prefix}-{key.hexdigest()[:32]}.pth"
        with suppress(Exception):  # Absent or damaged: computing it again mends both.
            return torch.load(path, mmap=True, weights_only=True)
        logits, *decoder = backbone.features(sample)
        # Rounded whether or not it is stored, so that the budget never changes the result.
        halved = torch.float16 if dtype == torch.float32 else dtype
        tensors = [logits, *(level.to(halved) for level in decoder)]
        self._store(path, tensors)
        return tensors

    def _store(self, path: Path, tensors: list[Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors) + 4096
        if size > self.budget or time.monotonic() < self.next_try:
            return
        with self._folder_lock():
            self.root.mkdir(exist_ok=True)
            used = int(self.tally.read_bytes()) if self.tally.exists() else None
            if used is None or self._left(used) < size:
                used = self._make_room(size)
            if self._left(used) >= size:
                write_text(self.tally, str(used + size))  # First, so that a kill leaves it too high.
                with written_whole(path) as scratch:
                    torch.save(tensors, scratch)
            else:  # Room only comes when another job ends.
                self.tally.unlink(missing_ok=True)
                self.next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES

    def _left(self, used: int) -> float:
        return min(self.budget, (used + shutil.disk_usage(self.root).free) / 2) - used

    def _make_room(self, size: int) -> int:
        """Gives the bytes that are used afterwards. It lists the whole folder, so it frees some to spare."""
        entries = {entry.name: entry.stat() for entry in os.scandir(self.root) if entry.name.endswith(".pth")}
        used = sum(stat.st_size for stat in entries.values())
        if self._left(used) < size:
            claimed, wanted = (self.prefix, *self._claimed()), size + used * _SHARE_FREED_AT_ONCE
            for name in sorted(entries, key=lambda name: entries[name].st_mtime):
                if not name.startswith(claimed) and self._left(used) < wanted:
                    (self.root / name).unlink(missing_ok=True)
                    used -= entries[name].st_size
        return used

    def _claimed(self) -> list[str]:
        """The backbones in use. Taking their room would only make two jobs undo each other's work."""
        prefixes = []
        for path in self.locks.glob("*.claim"):
            try:
                with FileLock(path, blocking=False):
                    pass
                path.unlink(missing_ok=True)
            except Timeout:
                prefixes.append(path.name.partition("-")[0])
        return prefixes

    def _folder_lock(self) -> FileLock:
        return FileLock(self.locks / "folder.lock")


def _working_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
