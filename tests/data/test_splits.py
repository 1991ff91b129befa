from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from cspca.data.splits import assign_splits


def cohort(rows):
    """Rows of (patient, label, fold)."""
    cases = [
        SimpleNamespace(case_id=f"c{number}", patient_id=f"p{patient}", fold=fold)
        for number, (patient, _, fold) in enumerate(rows)
    ]
    return cases, {case.case_id: row[1] for case, row in zip(cases, rows, strict=True)}


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from([0, 1, None]), st.none()), min_size=1),
    st.randoms(),
)
def test_patients_stay_whole_and_are_tested_once_whatever_the_row_order(rows, random):
    cases, labels = cohort(rows)
    tested = Counter()
    for fold in range(5):
        splits = assign_splits(cases, labels, fold)
        assert splits == assign_splits(random.sample(cases, len(cases)), labels, fold)
        by_patient = defaultdict(set)
        for case in cases:
            by_patient[case.patient_id].add(splits[case.case_id])
        assert all(len(sides) == 1 for sides in by_patient.values())
        tested.update(case_id for case_id, split in splits.items() if split == "test")
    assert tested == Counter(list(labels))


def test_splits_are_stratified():
    cases, labels = cohort([(number, int(number < 50), None) for number in range(200)])
    counts = Counter((split, labels[case_id]) for case_id, split in assign_splits(cases, labels, 3).items())
    assert [counts[split, 1] for split in ("train", "tune", "test")] == [34, 6, 10]
    assert [counts[split, 0] for split in ("train", "tune", "test")] == [102, 18, 30]


def test_stated_folds_are_the_test_set():
    cases, labels = cohort([(number, number % 2, number % 3) for number in range(30)])
    splits = assign_splits(cases, labels, 2)
    assert [splits[case.case_id] == "test" for case in cases] == [case.fold == 2 for case in cases]
    with pytest.raises(InputError, match="no fold 4; this dataset has folds 0, 1, 2"):
        assign_splits(cases, labels, 4)
