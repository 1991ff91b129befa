"""The one error that users are expected to meet."""


class InputError(ValueError):
    """A fault that the user can mend. Commands show the message alone, so it names the file and the cause."""
