"""`run.json`: what was run, and how its cases were decided."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from analysis.decision import MIN_VOLUME_MM3
from analysis.errors import InputError
from analysis.files import write_json
from analysis.verdict import Decision

FORMAT = "cspca run"
FORMAT_VERSION = 1
IDEAL = "ideal"
"""The scenario in which no sequence is spoilt."""
INFERENCE, EVALUATION, IMPORTED = "inference", "evaluation", "imported"


def library_versions(*further: str) -> dict[str, str]:
    """Those that bear on any run's results, and the `further` ones."""
    return {name: version(name) for name in ("cspca", "numpy", "scipy", "picai_eval", *further)}


@dataclass(frozen=True, kw_only=True)
class RunHeader:
    """The fields are the keys that docs/reference/runs.md describes."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    complete: bool = False
    moved_to: str | None = None
    """Set once this run's copy under `_earlier` is whole, while its files here are being removed."""
    kind: str = ""
    model: str = ""
    prepared_dir: str = "."
    strata: list[str] = field(default_factory=list)

    threshold: float
    bare_threshold: float | None = None
    min_volume_mm3: float = MIN_VOLUME_MM3
    findings_within_mm: float | None = None
    lowest_threshold: float = 0

    demo_weights: bool = False
    backbone: str | None = None
    variant: str | None = None
    seed: int | None = None
    fold: int | None = None
    scenario: str = IDEAL
    flip: bool = False
    members: list[dict[str, Any]] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)
    shift: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=library_versions)
    settings: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    further: dict[str, Any] = field(default_factory=dict)
    """No key itself: it holds those that another program has added."""

    def decision(self, model: str = "model") -> Decision:
        """That of the "model", or of the "bare" backbone, which shares it unless it has a threshold."""
        own = Decision(self.threshold, self.min_volume_mm3, self.findings_within_mm)
        if model == "bare" and self.bare_threshold is not None:
            return replace(own, threshold=self.bare_threshold)
        return own

    def stored(self) -> dict[str, Any]:
        """As the file holds it."""
        own = asdict(self)
        return own.pop("further") | own

    def write(self, folder: Path) -> None:
        write_json(folder / "run.json", self.stored())

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "run.json"
        if not path.is_file():
            raise InputError(f"{folder}: not a run folder, as it holds no run.json")
        try:
            stored = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path}: damaged, or not written by cspca ({error})") from error
        is_ours = isinstance(stored, dict) and stored.get("format") == FORMAT
        if not (is_ours and "threshold" in stored and isinstance(stored.get("format_version"), int)):
            raise InputError(f"{path}: not written by cspca")
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path}: written by a newer release of cspca (format {stored['format_version']}; "
                f"this one reads up to {FORMAT_VERSION}). Upgrade cspca"
            )
        own = {key.name: stored.pop(key.name) for key in fields(cls)[:-1] if key.name in stored}
        return cls(**own, further=stored)
