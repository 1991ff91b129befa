"""An experiment's cohorts, and the hashes by which a change in them is noticed."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from analysis.parallel import in_order
from cspca.data.dataset import load_dataset
from cspca.data.digests import content_digest, text_digest
from cspca.data.manifest import Case
from cspca.data.memo import FileMemo
from cspca.simulator.cohort import MAX_STUDIES, PHANTOM_VERSION
from cspca.simulator.sites import SITES
from cspca.study.fields import Field


@dataclass(frozen=True)
class Cohort:
    """A dataset, phantoms to be drawn, or, with neither, one that the command line has yet to name."""

    path: Path | None = None
    phantoms: tuple[int, int, str] | None = None
    """How many, their seed and their site."""
    studies: int = 0
    training_digest: str = ""
    """Of all that training reads. A new stratum, such as a PSA column, leaves it as it is."""
    digest: str = ""

    @classmethod
    def parse(cls, field: Field) -> Self:
        if isinstance(field.value, str):
            return cls(field.path())
        if not isinstance(field.value, dict) or not field.value:
            raise field.must_be('a path, or an object such as {"phantoms": 100}')
        if "studies" in field.entries(("studies", "phantoms", "seed", "site")):
            return cls(studies=field.entries(["studies"])["studies"].whole_number(1, MAX_STUDIES))
        fields = field.with_defaults({"phantoms": None, "seed": 0, "site": "a"})
        count = fields["phantoms"].whole_number(1, MAX_STUDIES)
        seed = fields["seed"].whole_number(0, 2**32 - 1)
        return cls(phantoms=(count, seed, fields["site"].choice(SITES)), studies=count)

    def identified(self, out: Path, memo: FileMemo) -> Self:
        """With its place, its size and its hashes. Phantoms are known by their recipe."""
        if self.phantoms:
            name = "-".join(map(str, (f"v{PHANTOM_VERSION}", *self.phantoms)))
            return replace(self, path=out / "phantoms" / name, training_digest=name, digest=name)
        if self.path is None:
            return self
        cases = sorted(load_dataset(self.path), key=lambda case: case.case_id)
        paths = list({file for case in cases for source in case.sources.values() for file in source.files})
        contents = dict(zip(paths, in_order(partial(_content, memo), paths), strict=True))
        training = text_digest(json.dumps([_described(case, contents) for case in cases]))
        digest = text_digest(json.dumps([training, [case.strata for case in cases]], sort_keys=True))
        return replace(self, studies=len(cases), training_digest=training, digest=digest)


def _content(memo: FileMemo, path: Path) -> str:
    try:
        return memo.of(path, content_digest)
    except OSError:  # The jobs will name this study as failed, and are run again once it is mended.
        return "unreadable"


def _described(case: Case, contents: dict[Path, str]) -> list[object]:
    images = {
        name: (*map(contents.get, source.files), source.choice) for name, source in case.sources.items()
    }
    return [case.case_id, case.patient_id, case.label, case.grade, case.fold, images]
