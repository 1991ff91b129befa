"""Reading other programs' checkpoints, without running anything that is in them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis.errors import InputError
from cspca.networks.design import Design, count_numbers
from cspca.networks.foreign import build_foreign

_USUAL_ENTRIES = ("model", "state_dict", "model_state_dict", "network", "net")
_SCALAR, _ARRAY = np.float32().__reduce__()[0], np.empty(0).__reduce__()[0]
_NUMPY_TYPES: list[Any] = [
    # nnU-Net logs its losses as NumPy numbers. NumPy 2 moved the module that restores them.
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *(np.ndarray, np.dtype),
    *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "bool")),
]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors, plain values and NumPy's numbers. Anything else is refused."""
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise InputError(f"{path}: is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`")
    try:
        with torch.serialization.safe_globals(_NUMPY_TYPES):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise InputError(
            f"{path}: is damaged, or holds Python objects, which are never loaded. "
            "If you trust it, save its state dict alone, in the environment that made it"
        ) from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path}: holds no state dict")
    return checkpoint


def load_network(design: Design, path: Path, entry: str | None) -> nn.Module:
    """One fold, from the state dict under `entry` or under a usual name."""
    checkpoint = read_checkpoint(path)
    if entry is not None and entry not in checkpoint:
        raise InputError(f"{path}: there is no entry {entry!r} in it")
    state = next((checkpoint[name] for name in (entry, *_USUAL_ENTRIES) if name in checkpoint), checkpoint)
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise InputError(f"{path}: holds no state dict, alone or under {', '.join(_USUAL_ENTRIES)}")
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise InputError(f"{path}: its weights hold NaN or infinity, so their training has diverged")
    try:
        return build_foreign(design.network, design.arguments, count_numbers(state), state)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except RuntimeError as error:
        raise InputError(
            f"{path}: these are not the weights of the {design.network} that the source describes. A network "
            f"that other code has changed can come in by `cspca import-maps`. {error!s:.300}"
        ) from error
