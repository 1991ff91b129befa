"""Train, tune and test sets, by patient. They depend on ids and labels, never on a seed or row order."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

from analysis.errors import InputError
from cspca.data.manifest import Case

FOLDS = 5
TUNE_SHARE = 0.15


def assign_splits(
    cases: Sequence[Case],
    labels: Mapping[str, int | None],
    fold: int,
    tune_share: float = TUNE_SHARE,
    trained_on: Collection[str] = (),
    earlier_roles: Mapping[str, bool] | None = None,
) -> dict[str, str]:
    """Map each case id to "train", "tune" or "test". `labels` is keyed by case id.

    Patients that earlier layers were `trained_on` are never chosen for tuning.
    """
    test = held_out_patients(cases, labels, fold, earlier_roles)
    tune: set[str] = set()
    for patients in _by_class((case for case in cases if case.patient_id not in test), labels)[:2]:
        if len(patients) > 1:
            unseen = [patient for patient in patients if patient not in trained_on]
            tune.update(unseen[: max(1, round(tune_share * len(patients)))])
    return {
        case.case_id: "test" if case.patient_id in test else "tune" if case.patient_id in tune else "train"
        for case in cases
    }


def states_folds(cases: Sequence[Case]) -> bool:
    """Whether the dataset gives any case a fold."""
    return any(case.fold is not None for case in cases)


def held_out_patients(
    cases: Sequence[Case],
    labels: Mapping[str, int | None],
    fold: int,
    earlier_roles: Mapping[str, bool] | None = None,
) -> set[str]:
    """The patients of one fold: as the manifest states, or else dealt out evenly within each class.

    A deal moves with every new patient or label, so `earlier_roles` says who stays held out or not.
    """
    if states_folds(cases):
        folds = {case.patient_id: case.fold for case in cases if case.fold is not None}
        known = sorted(set(folds.values()))
    else:
        known = list(range(FOLDS))
        # Dealing from the last fold leaves a cohort of a few studies whole for training on fold 0.
        dealt = enumerate(chain(*_by_class(cases, labels)))
        folds = {patient: known[-1 - turn % FOLDS] for turn, patient in dealt}
        folds |= {patient: fold if held_out else -1 for patient, held_out in (earlier_roles or {}).items()}
    if fold not in known:
        raise InputError(f"there is no fold {fold!r}; this dataset has folds {', '.join(map(str, known))}")
    return {patient for patient, own in folds.items() if own == fold}


def _by_class(cases: Iterable[Case], labels: Mapping[str, int | None]) -> list[list[str]]:
    """Patients with cancer in any study, then negative ones, then unknown ones, each in a fixed shuffle."""
    seen: dict[str, set[int | None]] = defaultdict(set)
    for case in cases:
        seen[case.patient_id].add(labels.get(case.case_id))
    classes: list[list[str]] = [[], [], []]
    for patient in sorted(seen, key=lambda patient: hashlib.sha256(patient.encode()).digest()):
        classes[0 if 1 in seen[patient] else 1 if 0 in seen[patient] else 2].append(patient)
    return classes
