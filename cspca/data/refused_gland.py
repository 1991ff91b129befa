"""A gland that was looked for and not believed, with a picture of what was found instead."""

from pathlib import Path

import numpy as np

from analysis.errors import InputError
from analysis.files import written_whole
from cspca.data.volume import Volume

_SLICES = 6


class ImplausibleGlandError(InputError):
    """`candidate` is a mask on the grid of `view`, in which padding is 0."""

    def __init__(self, message: str, view: Volume, candidate: np.ndarray) -> None:
        super().__init__(message)
        self.view, self.candidate = view, candidate

    def with_picture(self, folder: Path, case_id: str) -> str:
        """Draw the candidate, and return the message with the picture's place."""
        from matplotlib.figure import Figure  # Slow to import, and rarely needed.

        filled = np.flatnonzero(
            (self.candidate if self.candidate.any() else self.view.array).any(axis=(1, 2))
        )
        shown = np.linspace(filled[0], filled[-1], _SLICES + 2)[1:-1].round().astype(int)
        figure = Figure(figsize=(2.5 * _SLICES, 2.9), dpi=110, facecolor="black")
        axes = figure.add_axes((0, 0, 1, 0.88))
        axes.imshow(np.hstack(list(self.view.array[shown])), cmap="gray")
        if self.candidate[shown].any():
            axes.contour(np.hstack(list(self.candidate[shown])), [0.5], colors="#00d0ff", linewidths=0.8)
        axes.set_title(
            "T2W, from foot to head.  Blue: the refused candidate, if any.", color="white", size=10
        )
        axes.set_axis_off()
        path = folder / "_refused_glands" / f"{case_id}.png"
        with written_whole(path) as scratch:
            figure.savefig(scratch)
        return f"{self}; see {path}"
