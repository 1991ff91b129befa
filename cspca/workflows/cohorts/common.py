"""What the cohorts of training and of a run share."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from cspca.data.cohort import PreparedCase
from cspca.data.manifest import Case
from cspca.data.preparation import Preparation
from cspca.weights import TrainedModel
from cspca.workflows.settings import flag

logger = logging.getLogger(__name__)


def raise_if_failed(failed: int, table: Path) -> None:
    """The last step of a workflow, so that a batch goes on past a bad study and still ends non-zero."""
    if failed:
        raise InputError(f"{failed} of the studies failed and were left out; {table} gives the reasons")


def dataset_item(
    study: PreparedCase, preparation: Preparation, left_out: dict[str, set[int]]
) -> dict[str, Any]:
    """What a config's transforms start from."""
    folds = {"folds_left_out": left_out[study.case.case_id]} if study.case.case_id in left_out else {}
    return {"prepared": study, "preparation": preparation, **folds}


def held_out_earlier(weights: TrainedModel | None, cases: Sequence[Case], fold: int) -> dict[str, bool]:
    """By patient, whether training on `fold` held him out: true only if every member of that fold did."""
    earlier_roles: dict[str, bool] = {}
    for member in weights.members if weights else ():
        if member.provenance.fold == fold and (record := member.record):
            earlier_roles |= {
                key: out and earlier_roles.get(key, True) for key, out in record.earlier_roles(cases).items()
            }
    return earlier_roles


def labels_by_case(studies: Sequence[PreparedCase]) -> dict[str, int | None]:
    """Each case id's label, with `None` where it is unknown."""
    return {study.case.case_id: study.label for study in studies}


def log_failures(studies: Sequence[PreparedCase]) -> None:
    """Warn of each study that could not be prepared, with the reason."""
    for study in studies:
        if study.path is None:
            logger.warning("%s failed: %s", study.case.case_id, study.reason)


def refuse_demo_weights(weights: TrainedModel, studies: Sequence[PreparedCase], allowed: Any) -> None:
    """Stop if weights from phantoms would meet a real scan, unless that is `allowed`."""
    real = [study.case.case_id for study in studies if study.path is not None and not study.phantom]
    weights.refuse_real_scans(real, flag("allow_demo_weights", allowed))


def log_folds_left_out(left_out: dict[str, set[int]]) -> None:
    """Say for how many studies an adopted model runs with some of its folds alone."""
    if left_out:
        logger.info("%d studies are scored only by the folds that have not seen the patient.", len(left_out))
