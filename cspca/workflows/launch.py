"""What MONAI's runner leaves undone: finding the bundle, catching misspelt overrides, and plain errors."""

import inspect
import json
import os
import re
import sys
from difflib import get_close_matches
from pathlib import Path
from types import TracebackType
from typing import Any

from monai.bundle import ConfigWorkflow

from analysis.errors import InputError
from cspca.workflows.label import adopt_training_request

_NEED_NO_REFERENCE = {
    *("_meta_", "imports", "initialize", "run", "finalize", "train", "validate", "train::trainer"),
    *("bundle_root", "device", "dataset_dir", "network_def", "evaluator", "postprocessing", "architecture"),
    *("save_execute_config", "is_not_rank0", "tracking_uri", "experiment_name", "run_name"),
}


def running_workflow() -> ConfigWorkflow | None:
    # MONAI tells a config neither where it lies nor what was overridden; only its caller knows.
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    return None


def running_config() -> dict[str, Any]:
    """The config being run, with its overrides; empty under a bare `ConfigParser`."""
    workflow = running_workflow()
    return {} if workflow is None else dict(workflow.parser.get())


def bundle_root(default: str) -> str:
    """The folder of the config being run, wherever it was copied to and started from."""
    workflow = running_workflow()
    if workflow is None:
        return default
    configs = workflow.config_root_path
    return str(configs.parent if configs.name == "configs" else configs.absolute().parent)


def sibling_bundle(bundle_root: str, name: str) -> str:
    return os.path.normpath(Path(bundle_root, "..", name))


def start() -> None:
    """The first step of every config."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    if main is not None and main.name == "monai.bundle.__main__":
        sys.excepthook = _show_cause
    _refuse_unused_settings(running_config())
    if workflow := running_workflow():
        adopt_training_request(workflow)


def _refuse_unused_settings(config: dict[str, Any]) -> None:
    """MONAI accepts any override. One that nothing refers to can only be a mistake."""
    text = json.dumps(config, default=str).replace("#", "::")
    used = set(re.findall(r"[@%](\w+)", text)) | set(re.findall(r"[@%](\w+::\w+)", text)) | _NEED_NO_REFERENCE
    sections = [f"{section}::{key}" for section in ("train", "validate") for key in config.get(section, ())]
    for name in [*config, *sections]:
        if name not in used and not name.startswith("_desc"):
            guess = get_close_matches(name, sorted(used), n=1)
            hint = f" Did you mean --{guess[0]}?" if guess else ""
            raise InputError(f"--{name} is not a setting of this config.{hint}")


def _show_cause(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """MONAI wraps errors in layers of RuntimeError. Show the user's own fault alone."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError | OSError):
        cause = cause.__cause__
    if cause is None:
        sys.__excepthook__(kind, error, trace)
    else:
        print(f"error: {cause}", file=sys.stderr)
