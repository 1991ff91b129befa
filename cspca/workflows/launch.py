"""The first steps of every config: finding its bundle, and taking over from MONAI's runner."""

import logging
import os
import sys
import traceback
from pathlib import Path
from types import TracebackType

import torch
from monai.utils import instantiate

from analysis.endings import causes, show_ending
from analysis.errors import InputError
from cspca.networks.allocator import reuse_freed_memory
from cspca.networks.devices import check_device, unused_gpu
from cspca.runner.config import RunningConfig
from cspca.runner.label_request import restate_training_request
from cspca.runner.overrides import refuse_mistakes
from cspca.runner.tracking import fit_tracking
from cspca.runner.typed_paths import misread_paths, respelt_paths
from cspca.workflows import ranks

_COMMAND_LINE, _LABEL_TRAINING = "monai.bundle.__main__", "monailabel.interfaces.utils.app"

logger = logging.getLogger(__name__)


def bundle_root(default: str) -> str:
    """The folder of the config being run, wherever it was copied to and started from."""
    if (configs := RunningConfig.find().folder) is None:
        return default
    return str(configs.parent if configs.name == "configs" else configs.absolute().parent)


def sibling_bundle(bundle_root: str, name: str) -> str:
    """The folder of another bundle beside this one."""
    return os.path.normpath(Path(bundle_root, "..", name))


def start() -> None:
    """Mend what MONAI has misread, refuse mistaken overrides, and make errors plain."""
    config = RunningConfig.find()
    program = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    if program in (_COMMAND_LINE, _LABEL_TRAINING):
        # The process is ours alone. A program that merely loads a bundle keeps its own settings.
        sys.excepthook = _show_cause
        reuse_freed_memory()
        _refuse_rival_processes(config)
    if config.folder is None:
        return
    if program == _COMMAND_LINE:
        config.override(misread_paths(sys.argv[1:], config.parser))
    restate_training_request(config)
    config.override(respelt_paths(config.content))
    refuse_mistakes(config)
    fit_tracking(config)
    if "device" in config.content:
        _try_device(config)


def _try_device(config: RunningConfig) -> None:
    # Under torchrun, `ranks.join` does this once the process has chosen its GPU.
    if not ranks.launched():
        check_device(config.parser.get_parsed_content("device"))
    is_named = isinstance(config.content["device"], str | torch.device)
    if not is_named and (problem := unused_gpu()):
        logger.warning("This runs on the CPU. %s", problem)


def _refuse_rival_processes(config: RunningConfig) -> None:
    # The group is open already when a head trains its demo backbone.
    works_together = "process_group" in config.content or torch.distributed.is_initialized()
    if ranks.launched() > 1 and not works_together:
        raise InputError(
            f"torchrun started {ranks.launched()} processes, which would overwrite each other's results. To "
            "train backbone_a2 or p2a_refine, list multi_gpu_train.json last in --config_file; run any "
            "other config without torchrun"
        )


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
