"""Where an experiment keeps its jobs, and how a finished one is recognised."""

import json
import logging
import shutil
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from analysis.files import write_json
from cspca.data.digests import content_digest
from cspca.data.memo import FileMemo
from cspca.study.jobs import Job

logger = logging.getLogger(__name__)

WEIGHTS = "models/model.pt"
RUN = "run"
LOG = "log.txt"
_RECEIPT = "done.json"


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

    status: str
    """"done", "failed", "blocked" or "stopped"."""
    reason: str = ""
    folder: str | None = None
    """Relative to the experiment's folder."""
    seconds: float = 0
    finished: str = ""
    failed_studies: list[str] = field(default_factory=list)
    """Each as "case id: reason"."""
    weights_digest: str = ""
    code: str = ""
    """Identifies the code that did the job."""


@dataclass(frozen=True)
class Store:
    """A job's folder is named by its key, so new settings or inputs never replace an earlier result."""

    root: Path

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def jobs(self) -> Path:
        return self.root / "jobs"

    @property
    def current(self) -> Path:
        return self.jobs / "current"

    def memo(self) -> FileMemo:
        return FileMemo(self.cache / "files_hashed.json")

    def folder(self, job: Job, weights: Outcome | None) -> Path:
        """`weights` is the outcome of the job whose weights this one uses."""
        return self.jobs / job.name / job.key(weights.weights_digest if weights else "")

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def record(self, folder: Path, outcome: Outcome, outputs: list[Path]) -> None:
        """The last step of a job. It counts as finished for as long as its `outputs` exist."""
        receipt = {"outcome": asdict(outcome), "outputs": list(map(self.relative, outputs))}
        write_json(folder / _RECEIPT, receipt)

    def finished(self, folder: Path) -> Outcome | None:
        try:
            receipt = json.loads((folder / _RECEIPT).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not all((self.root / name).exists() for name in receipt["outputs"]):
            return None
        digest = content_digest(folder / WEIGHTS) if (folder / WEIGHTS).exists() else ""
        return replace(Outcome(**receipt["outcome"]), folder=self.relative(folder), weights_digest=digest)

    def finished_jobs(self, jobs: list[Job]) -> dict[str, Outcome]:
        found: dict[str, Outcome] = {}
        for job in jobs:
            weights = found.get(job.weights_from or "")
            if (weights or not job.weights_from) and (outcome := self.finished(self.folder(job, weights))):
                found[job.name] = outcome
        return found

    def unlink_weights(self) -> None:
        if self.current.exists():
            shutil.rmtree(self.current)

    def link_weights(self, job: Job, outcome: Outcome | None) -> None:
        """A name without the key, which a glob can use without meeting the weights of earlier settings."""
        if job.kind != "train" or outcome is None or outcome.status != "done":
            return
        link = (self.current / job.name).parent
        models = Path("../../..", str(outcome.folder), WEIGHTS).parent
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(models, target_is_directory=True)
        except OSError as error:  # A disk without links is no reason to stop the other jobs.
            logger.warning("%s: cannot make this link (%s)", link, error.strerror)
