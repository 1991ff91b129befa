import logging
import re
import signal
import time
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import date
from pathlib import Path

from analysis.optional import require_extra
from cspca.deploy.ledger import open_ledger
from cspca.deploy.options import add_model_arguments, load_model

_MOST = 100_000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the archive's DICOMweb root, such as https://pacs.example.org/dicom-web")
    add_model_arguments(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="for the watcher's memory and each result")
    add("--once", action="store_true", help="poll once and end, as for cron")
    add("--dry_run", action="store_true", help="store nothing, and keep the objects in DIR/dry_run")
    add("--since", type=_day, metavar="YYYY-MM-DD|all", help="also score the studies that are there already")
    add("--days", type=_count, default=14, help="how old a new study's date may be; default: %(default)s")
    add("--settle", type=_count, default=600, help="seconds with no new image; default: %(default)s")
    add("--interval", type=_count, default=60, help="seconds between polls; default: %(default)s")
    add("--match", type=_pattern, default="pr[oó]sta", help="sought in descriptions; default: %(default)s")


def run(arguments: Namespace) -> int:
    require_extra("dicom", "cspca watch", "dicomweb_client", "highdicom")
    from cspca.deploy.archive import Archive
    from cspca.deploy.watcher import Rules, Watcher

    _set_up_process()
    archive = Archive(arguments.url)
    rules = Rules(arguments.match, arguments.settle, arguments.days, arguments.since, arguments.dry_run)
    model = load_model(arguments)
    # What a dry run has done must not count as stored.
    folder = arguments.out / "dry_run" if arguments.dry_run else arguments.out
    with open_ledger(folder) as ledger:
        watcher = Watcher(archive, model, ledger, folder, rules)
        watcher.poll()
        while not arguments.once:
            time.sleep(max(arguments.interval, 1))
            watcher.poll()
    return int(watcher.faults > 0)


def _set_up_process() -> None:
    # As a container's first process, it would otherwise ignore the request to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # These libraries' warnings quote headers and replies, which hold names.
    for library in ("pydicom", "highdicom", "dicomweb_client", "urllib3"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=library)


def _day(text: str) -> date:
    try:
        day = date.min if text == "all" else date.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a date such as 2025-01-31 nor 'all'") from None
    if day > date.today():
        raise ArgumentTypeError(f"{text} is in the future")
    return day


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) > _MOST:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to {_MOST}")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise ArgumentTypeError(f"{text!r} is not a regular expression ({error})") from None
