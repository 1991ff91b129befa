"""Which studies a workflow uses, and the checks that keep its results honest."""

from cspca.workflows.cohorts.common import raise_if_failed
from cspca.workflows.cohorts.run import RunCohort
from cspca.workflows.cohorts.training import TrainingCohort

__all__ = ["RunCohort", "TrainingCohort", "raise_if_failed"]
