"""The errors that users are expected to meet."""

from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


class InputError(ValueError):
    """A fault that the user can mend. Commands show the message alone, so it names the file and the cause."""


class WriteError(OSError):
    """A file that could not be written, as on a full or read-only disk. It ends a batch, not one case."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


class UndefinedError(InputError):
    """The data give this statistic no value. The message is the reason, shown in the value's place."""


class TooFewPatientsError(UndefinedError):
    """The statistic has a value, but no interval that could be trusted."""


def attempt(compute: Callable[..., Value], *arguments: Any) -> Value | UndefinedError:
    """The result, or the reason why there is none."""
    try:
        return compute(*arguments)
    except UndefinedError as reason:
        return reason
