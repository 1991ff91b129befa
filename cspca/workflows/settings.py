"""Checking the settings that users type, and choosing between a config's recipes."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from monai.utils import set_determinism

from analysis.errors import InputError
from cspca.networks import Backbone


def choose_recipe(
    recipes: dict[str, dict[str, Any]],
    name: str | None,
    dataset_dir: Any,
    fine_tune: Any = False,
    **overrides: Any,
) -> SimpleNamespace:
    """The named recipe, or the first with a dataset and "demo" without, under the non-null overrides."""
    if name is None:
        name = "demo" if dataset_dir is None else next(iter(recipes))
    if name not in recipes:
        raise InputError(f"--recipe must be one of {', '.join(recipes)}, not {name!r}")
    chosen = dict(recipes[name])
    slowdown = chosen.pop("fine_tune_slowdown", 1)
    chosen["learning_rate"] /= slowdown if flag("fine_tune", fine_tune) else 1
    chosen |= {key: value for key, value in overrides.items() if value is not None}
    for key in ("epochs", "batch_size"):
        whole_number(key, chosen[key], at_least=1)
    number_between("learning_rate", chosen["learning_rate"], 0, math.inf)
    return SimpleNamespace(recipe=name, **chosen)


def modality_dropout(backbone: Backbone, prob: float) -> float:
    """The recipe's dropout for a backbone that is built for it, and none for the others."""
    return prob if backbone.trains_with_modality_dropout else 0.0


def seed_everything(seed: Any) -> None:
    """Some CUDA gradients are not repeatable in any case, so cuDNN may pick its fastest kernels."""
    set_determinism(whole_number("seed", seed))
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True


def whole_number(name: str, value: Any, at_least: int = 0) -> int:
    """The value of `--name`, which may be neither a float nor a bool."""
    if type(value) is not int or value < at_least:
        raise InputError(f"--{name} must be a whole number of at least {at_least}, not {value!r}")
    return value


def number_between(name: str, value: Any, low: float, high: float) -> float:
    """The value of `--name`, which may equal neither limit."""
    if type(value) not in (int, float) or not low < value < high:
        raise InputError(f"--{name} must be a number above {low} and below {high}, not {value!r}")
    return float(value)


def number_from(name: str, value: Any, low: float) -> float:
    """The value of `--name`, which may equal `low` and must be finite."""
    if type(value) not in (int, float) or not low <= value < math.inf:
        raise InputError(f"--{name} must be a number of at least {low}, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """The command line gives `false` as text, which Python would take for true."""
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if str(value).lower() not in words:
        raise InputError(f"--{name} must be true or false, not {value!r}")
    return words[str(value).lower()]


def path(name: str, value: Any) -> Path:
    """A config may give a folder named 2024 as a number. A flag with no value comes as true."""
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or value == "":
        raise InputError(f"--{name} needs a path, not {value!r}")
    return Path(str(value)).expanduser()
