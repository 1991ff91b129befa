"""`study.json`. The code calls what `cspca study` runs an experiment, as a study is an MR examination."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from analysis.errors import InputError
from analysis.files import write_json

FILE_NAME = "study.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class JobRecord:
    """What a job was for, and how it ended. Paths are relative to the experiment's folder."""

    name: str
    kind: str
    bundle: str | None
    head: str | None
    backbone: str | None
    fold: int | None
    seed: int | None
    scenario: str | None
    cohort: str | None
    analyses: list[str]
    status: str
    reason: str
    run: str | None
    folder: str | None = None
    log: str | None = None
    seconds: float = 0
    finished: str = ""
    failed_studies: Sequence[str] = ()
    """Each as "case id: reason"."""
    code: str = ""
    """Identifies the code that did the job."""

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        """From those of the `facts` that are fields."""
        return cls(**{key.name: facts[key.name] for key in fields(cls) if key.name in facts})


@dataclass(frozen=True, kw_only=True)
class ExperimentRecord:
    """The plan as it was given, and every job."""

    format_version: int = FORMAT_VERSION
    cspca: str = field(default_factory=lambda: version("cspca"))
    name: str
    plan: dict[str, Any]
    jobs: list[JobRecord]

    def write(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= FORMAT_VERSION:
                return cls(
                    name=stored["name"],
                    plan=dict(stored["plan"]),
                    jobs=list(map(JobRecord.of, stored["jobs"])),
                )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: cannot read this study ({type(error).__name__}: {error})") from error
        raise InputError(f"{path}: written by a newer release of cspca; upgrade to read it")
