"""A study as one 4D NIfTI, which is all that MONAI Label can hand to a bundle."""

import re
from pathlib import Path

import numpy as np

from analysis.errors import InputError
from analysis.prepared import PHANTOM_MARK, SEQUENCES
from cspca.data.diffusion import COMPUTED
from cspca.data.geometry import resampled
from cspca.data.volume import Volume

_MARK = re.compile(r"cspca (?:phantom )?stack: (\S+)(?: computed: (\S+))?")


def stacked_sequences(description: str) -> list[str]:
    """What each volume holds, from a NIfTI's `descrip`: "-" for a gap, and nothing if it is no stack."""
    match = _MARK.fullmatch(description)
    return match[1].split(",") if match else []


def stack_notes(description: str, sequence: str) -> tuple[str, ...]:
    """The note for a sequence that the stack's header marks as computed, if it does."""
    match = _MARK.fullmatch(description)
    return (f"{COMPUTED} before it was stacked",) * bool(match and sequence in (match[2] or "").split(","))


def volume_index(description: str, sequence: str, path: Path) -> int:
    """The place of `sequence` on the stack's fourth axis. One that it lacks is refused."""
    names = stacked_sequences(description)
    if sequence not in names:
        raise InputError(f"{path}: this stack holds {', '.join(names)}, and no {sequence or 'single volume'}")
    return names.index(sequence)


def write_stack(path: Path, t2w: Volume, diffusion: dict[str, Volume]) -> None:
    """On the T2W's grid. A missing sequence is zeros, and the header says so."""
    arrays = {name: resampled(volume, t2w.grid) for name, volume in diffusion.items()} | {"t2w": t2w.array}
    volumes = [arrays.get(name, np.zeros(t2w.grid.shape)) for name in SEQUENCES]
    mark = PHANTOM_MARK if t2w.description.startswith(PHANTOM_MARK) else "cspca"
    names = ",".join(name if name in arrays else "-" for name in SEQUENCES)
    computed = [
        name for name, volume in diffusion.items() if any(n.startswith(COMPUTED) for n in volume.notes)
    ]
    names += f" computed: {','.join(computed)}" * bool(computed)
    t2w.grid.write_nifti(path, np.stack(volumes, dtype=np.float32), f"{mark} stack: {names}")
