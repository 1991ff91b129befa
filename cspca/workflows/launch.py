"""What MONAI's runner leaves undone: finding the bundle, catching misspelt overrides, and plain errors."""

import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import instantiate

from analysis.endings import causes, show_ending
from analysis.errors import InputError
from cspca.workflows import ranks
from cspca.workflows.allocator import reuse_freed_memory
from cspca.workflows.label import adopt_training_request
from cspca.workflows.typed_paths import misread_paths, respelt_paths, same_setting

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
    program = None if main is None else main.name
    if program in ("monai.bundle.__main__", "monailabel.interfaces.utils.app"):
        # The process is ours alone. A program that merely loads a bundle keeps its own settings.
        sys.excepthook = _show_cause
        reuse_freed_memory()
        _refuse_rival_processes()
    if (workflow := running_workflow()) is None:
        return
    if program == "monai.bundle.__main__":
        _override(workflow, misread_paths(sys.argv[1:], workflow.parser))
    adopt_training_request(workflow)
    _override(workflow, respelt_paths(running_config()))
    config = running_config()
    stored = [each for each in _stored_configs(workflow.config_root_path) if each.keys() <= config.keys()]
    _refuse_unused_settings(config, stored)
    _refuse_idle_overrides(config, stored)
    if isinstance(device := config.get("device"), str) and not device.startswith(("$", "@")):
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"--device {device} cannot be used here: {error}") from error


def _override(workflow: ConfigWorkflow, settings: dict[str, Any]) -> None:
    if settings:
        workflow.parser.update(settings)
        workflow.parser.parse(reset=True)


def _refuse_rival_processes() -> None:
    # The group is open already when a head trains its demo backbone.
    works_together = "process_group" in running_config() or torch.distributed.is_initialized()
    if ranks.launched() > 1 and not works_together:
        raise InputError(
            f"torchrun started {ranks.launched()} processes, which would overwrite each other's results. To "
            "train backbone_a2 or p2a_refine, list multi_gpu_train.json last in --config_file; run any "
            "other config without torchrun"
        )


def _refuse_unused_settings(config: dict[str, Any], stored: list[dict[str, Any]]) -> None:
    """MONAI accepts any override. One that nothing refers to can only be a mistake."""
    # An override can replace the only reference to a setting, so the file as it was stored counts too.
    text = json.dumps([config, *stored], default=str).replace("#", "::")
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


def _refuse_idle_overrides(config: dict[str, Any], stored: list[dict[str, Any]]) -> None:
    """Settings that a config has, but that this run would never read."""
    idle = {}
    if "@postprocessing" not in json.dumps(config, default=str):
        idle["postprocessing"] = "it shapes MONAI Label's reply alone, and a run folder is written without it"
    if str(config.get("fine_tune")).lower() in ("true", "yes", "1"):
        reason = "--fine_tune keeps the backbone inside the head's own weights; leave out one of the two"
        idle |= dict.fromkeys(("backbone_file", "backbone_bundle"), reason)
    for name, reason in idle.items():
        is_as_stored = not stored or any(same_setting(config.get(name), each.get(name)) for each in stored)
        if config.get(name) is not None and not is_as_stored:
            raise InputError(f"--{name} would have no effect: {reason}")


def _stored_configs(configs_dir: Path) -> Iterator[dict[str, Any]]:
    for file in sorted(configs_dir.glob("*.json")):
        with suppress(ValueError, OSError):  # A draft beside the config being run is no reason to stop.
            if isinstance(stored := ConfigParser.load_config_file(file), dict):
                yield stored


def _is_misspelt_argument(error: BaseException) -> bool:
    """Only a call that MONAI makes takes its keywords from the config. Any other is our own mistake."""
    if not isinstance(error, TypeError) or "unexpected keyword argument" not in str(error):
        return False
    callers = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    return callers[-1:] == [instantiate.__module__]


def _show_cause(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if any(map(ranks.lost_another, causes(error))):
        print(f"Process {ranks.rank()} stops, as another has ended.", file=sys.stderr)
    else:
        show_ending(error, sys.argv[1:], _is_misspelt_argument)
