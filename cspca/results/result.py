"""One study's result as a Python object."""

import base64
import io
from html import escape
from typing import Any

import pandas as pd
import SimpleITK as sitk

from analysis.key_images import key_images
from analysis.run_writer import DEMO_MARK
from analysis.sequences import sequence_marks
from analysis.verdict import Verdict
from cspca.weights.provenance import Provenance


class Result:
    """What `Model.predict` returns. A notebook shows its verdict, findings and key images."""

    def __init__(self, verdict: Verdict, provenance: Provenance) -> None:
        self.verdict, self.provenance = verdict, provenance
        self.score: float = verdict.score
        """In log-odds, as in `cases.csv`."""
        self.flagged: bool = verdict.flagged
        self.threshold: float = verdict.decision.threshold
        """A probability."""
        self.findings: list[dict[str, Any]] = verdict.findings
        """As in `findings.json`, most probable first."""
        self.notes: tuple[str, ...] = verdict.study.notes
        """What preparation chose, computed or doubted, and where the gland came from."""
        self.demo_weights: bool = provenance.demo
        verdict.explain = None  # It holds the network's features, which are large.

    @property
    def probability(self) -> sitk.Image:
        """The probability of cancer in each voxel of the T2W."""
        return self.verdict.study.scan_grid.image(self.verdict.probability)

    @property
    def detection(self) -> sitk.Image:
        """Each finding filled with its peak probability, on the T2W's grid."""
        return self.verdict.study.scan_grid.image(self.verdict.detection)

    def __repr__(self) -> str:
        return f"<cspca result: {' '.join(self._sentences())}>"

    def _repr_html_(self) -> str:
        key_images(self.verdict).save(picture := io.BytesIO(), format="png")
        source = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
        rows = [{k: v for k, v in finding.items() if not isinstance(v, dict)} for finding in self.findings]
        table = pd.DataFrame(rows, index=range(1, len(rows) + 1)).to_html(float_format="{:.6g}".format)
        return (
            f"<p><b>{escape(' '.join(self._sentences()))}</b></p>{table if rows else ''}"
            f'<img src="{source}" alt="The sequences through each finding" style="max-width: 100%">'
            f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in self.notes)}</ul>"
        )

    def _sentences(self) -> list[str]:
        count = len(self.findings)
        verdict = f"Flagged, with {count} finding{'s' * (count > 1)}" if self.flagged else "Not flagged"
        marks = sequence_marks(self.verdict.study)
        return [
            f"{verdict} at a threshold of {self.threshold:.3g} (score {self.score:.2f}).",
            *(
                f"{kind.removesuffix('_sequences').capitalize()}: {', '.join(names).upper()}."
                for kind, names in marks.items()
                if names
            ),
            f"{DEMO_MARK}." if self.demo_weights else "For research use.",
        ]
