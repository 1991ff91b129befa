"""The errors that users are expected to meet."""


class InputError(ValueError):
    """A fault that the user can mend. Commands show the message alone, so it names the file and the cause."""


class UndefinedError(InputError):
    """The data give this statistic no value. The message is the reason, shown in the value's place."""
