"""How a command ends when it cannot go on: one line for what the user can mend, else the traceback."""

import errno
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from analysis.errors import InputError, WriteError

TRACEBACK_VARIABLE = "CSPCA_TRACEBACK"
_STOPPED = 130
_MACHINE_FAULTS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM),
    *(errno.EIO, errno.ESTALE, errno.ENAMETOOLONG, errno.EADDRINUSE, errno.EPIPE),
}


def run_command(command: Callable[[], int], typed: Sequence[str]) -> int:
    """The exit status of `command`, which the user started with the words `typed`."""
    try:
        return command()
    except (Exception, KeyboardInterrupt) as error:
        return show_ending(error, typed)


def show_ending(
    error: BaseException, typed: Sequence[str], also_plain: Callable[[BaseException], bool] = lambda _: False
) -> int:
    """Print why the command stops, and return its exit status."""
    # A bar that was left open would share the message's line, and be drawn again below it.
    for bar in list(getattr(tqdm, "_instances", ())):
        bar.close()
    stopped = any(isinstance(cause, KeyboardInterrupt) for cause in causes(error))
    plain = next(
        (cause for cause in causes(error) if _can_be_mended(cause, typed) or also_plain(cause)), None
    )
    if os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0") or not (stopped or plain):
        traceback.print_exception(error)
    if stopped:
        print("Stopped. What was finished is kept.", file=sys.stderr)
        return _STOPPED
    if plain is None:
        print("cspca did not expect this error. Please report it with the traceback above.", file=sys.stderr)
    elif isinstance(plain, OSError) and plain.filename:
        print(f"error: {plain.filename}: {plain.strerror}", file=sys.stderr)
    else:
        print(f"error: {plain}", file=sys.stderr)
    return 1


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that it wraps, outermost first."""
    while error is not None:
        yield error
        error = error.__cause__


def _can_be_mended(error: BaseException, typed: Sequence[str]) -> bool:
    """A missing file is the user's to mend only if they named it. Otherwise it is our own mistake."""
    if isinstance(error, InputError | WriteError):
        return True
    if not isinstance(error, OSError):
        return False
    if error.errno in _MACHINE_FAULTS:
        return True
    if not isinstance(error.filename, str | Path):
        return False
    path = Path(error.filename).absolute()
    values = (word.partition("=")[2] if word.startswith("-") else word for word in typed)
    named = [Path(value).absolute() for value in values if value]
    is_in_the_way = error.errno in (errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
    return any(
        failure.is_relative_to(path) or (is_in_the_way and path.is_relative_to(failure)) for failure in named
    )
