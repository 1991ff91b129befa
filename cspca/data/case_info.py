"""What a run folder records of a manifest's row."""

from analysis.prepared import SEQUENCES
from analysis.run_writer import CaseInfo
from cspca.data.manifest import Case


def case_info(case: Case, label: int | None, seen: str = "") -> CaseInfo:
    """The case's ids and strata, with its grade as one more stratum."""
    grade = {} if case.grade is None else {"grade": str(case.grade)}
    unnamed = tuple(name for name in SEQUENCES if name not in case.sources)
    return CaseInfo(case.case_id, case.patient_id, label, grade | case.strata, seen, unnamed)
