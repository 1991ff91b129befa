"""How a job's failure travels."""

from analysis.errors import InputError, WriteError


class JobFailedError(Exception):
    """Its arguments are the job's name and its `Outcome`. Dask hands it on to the job's dependants."""


def root_cause(error: BaseException) -> BaseException:
    """MONAI wraps the cause in layers of RuntimeError."""
    while not isinstance(error, InputError | WriteError) and error.__cause__:
        error = error.__cause__
    return error
