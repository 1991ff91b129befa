"""A frozen backbone's features, computed once per field and kept on disk within a budget."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from analysis.files import written_whole
from cspca.networks import Backbone, Features


class FeatureCache:
    """Entries are memory-mapped, so the only memory they take is the system's own reclaimable page cache.

    The folder never grows past `budget_gb`, nor takes more than half of the free disk. Other backbones'
    entries give way first, oldest first; fields that still do not fit are computed each time.
    """

    def __init__(self, cache_dir: Path, backbone_sha256: str, budget_gb: float) -> None:
        self.root = cache_dir / "features"
        self.root.mkdir(parents=True, exist_ok=True)
        self.prefix = backbone_sha256[:16]
        entries = sorted(self.root.glob("*.pth"), key=lambda path: path.stat().st_mtime)
        self.foreign = [path for path in entries if not path.name.startswith(self.prefix)]
        used = sum(path.stat().st_size for path in entries)
        self.room = min(budget_gb * 1e9, (used + shutil.disk_usage(self.root).free) / 2) - used

    def __call__(self, backbone: Backbone, image: Tensor) -> Features:
        samples = [self._stored_or_computed(backbone, sample) for sample in image.split(1)]
        logits, *decoder = (
            parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*samples, strict=True)
        )
        dtype = _working_dtype(image)
        return Features(logits.to(image.device), *(each.to(image.device, dtype) for each in decoder))

    def _stored_or_computed(self, backbone: Backbone, sample: Tensor) -> list[Tensor]:
        dtype = _working_dtype(sample)
        key = hashlib.sha256(f"{dtype}{tuple(sample.shape)}".encode())
        key.update(sample.cpu().contiguous().numpy().data)
        path = self.root / f"{self.prefix}-{key.hexdigest()[:32]}.pth"
        with suppress(Exception):  # Absent or damaged: computing it again mends both.
            return torch.load(path, mmap=True, weights_only=True)
        logits, *decoder = backbone.features(sample)
        # Rounded whether or not it is stored, so that the budget never changes the result.
        halved = torch.float16 if dtype == torch.float32 else dtype
        tensors = [logits.cpu(), *(each.to("cpu", halved) for each in decoder)]
        if self._make_room(sum(tensor.nbytes for tensor in tensors) + 4096):
            with written_whole(path) as scratch:
                torch.save(tensors, scratch)
        return tensors

    def _make_room(self, size: int) -> bool:
        while self.room < size and self.foreign:
            oldest = self.foreign.pop(0)
            with suppress(FileNotFoundError):
                self.room += oldest.stat().st_size
                oldest.unlink()
        if self.room < size:
            return False
        self.room -= size
        return True


def _working_dtype(image: Tensor) -> torch.dtype:
    kind = image.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
