"""What MONAI's runner leaves undone: finding the bundle, catching misspelt overrides, and plain errors."""

import inspect
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from monai.bundle import ConfigParser, ConfigWorkflow

from analysis.errors import InputError
from cspca.workflows import ranks
from cspca.workflows.allocator import reuse_freed_memory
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
    if main is not None and main.name in ("monai.bundle.__main__", "monailabel.interfaces.utils.app"):
        # The process is ours alone. A program that merely loads a bundle keeps its own settings.
        sys.excepthook = _show_cause
        reuse_freed_memory()
        _refuse_rival_processes()
    if (workflow := running_workflow()) is None:
        return
    adopt_training_request(workflow)
    config = running_config()
    _refuse_unused_settings(config, workflow.config_root_path)
    if isinstance(device := config.get("device"), str) and not device.startswith(("$", "@")):
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"--device {device} cannot be used here: {error}") from error


def _refuse_rival_processes() -> None:
    # The group is open already when a head trains its demo backbone.
    works_together = "process_group" in running_config() or torch.distributed.is_initialized()
    if ranks.launched() > 1 and not works_together:
        raise InputError(
            f"torchrun started {ranks.launched()} processes, which would overwrite each other's results. To "
            "train backbone_a2 or p2a_refine, list multi_gpu_train.json last in --config_file; run any "
            "other config without torchrun"
        )


def _refuse_unused_settings(config: dict[str, Any], configs_dir: Path) -> None:
    """MONAI accepts any override. One that nothing refers to can only be a mistake."""
    # An override can replace the only reference to a setting, so the file as it was stored counts too.
    overridden = [each for each in _stored_configs(configs_dir) if each.keys() <= config.keys()]
    text = json.dumps([config, *overridden], default=str).replace("#", "::")
    used = set(re.findall(r"[@%](\w+)", text)) | set(re.findall(r"[@%](\w+::\w+)", text)) | _NEED_NO_REFERENCE
    sections = [f"{section}::{key}" for section in ("train", "validate") for key in config.get(section, ())]
    recipes = [(f"recipes::{name}::", keys) for name, keys in config.get("recipes", {}).items()]
    read = set(re.findall(r"@settings\.(\w+)", text))
    used |= {prefix + key for prefix, _ in recipes for key in read}
    for name in [*config, *sections, *(prefix + key for prefix, keys in recipes for key in keys)]:
        if name not in used and not name.startswith("_desc"):
            guess = get_close_matches(name, sorted(used), n=1)
            hint = f" Did you mean --{guess[0]}?" if guess else ""
            raise InputError(f"--{name} is not a setting of this config.{hint}")


def _stored_configs(configs_dir: Path) -> Iterator[dict[str, Any]]:
    for file in sorted(configs_dir.glob("*.json")):
        with suppress(ValueError, OSError):  # A draft beside the config being run is no reason to stop.
            if isinstance(stored := ConfigParser.load_config_file(file), dict):
                yield stored


def _is_users_fault(error: BaseException) -> bool:
    is_misspelt_argument = isinstance(error, TypeError) and "unexpected keyword argument" in str(error)
    return is_misspelt_argument or isinstance(error, InputError | OSError)


def _show_cause(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """MONAI wraps errors in layers of RuntimeError. Show the user's own fault alone."""
    cause: BaseException | None = error
    while cause is not None and not (_is_users_fault(cause) or ranks.lost_another(cause)):
        cause = cause.__cause__
    if cause is None:
        sys.__excepthook__(kind, error, trace)
    elif ranks.lost_another(cause):
        print(f"Process {ranks.rank()} stops, as another has ended.", file=sys.stderr)
    else:
        print(f"error: {cause}", file=sys.stderr)
