"""MONAI accepts any override. These are the ones that can only be mistakes."""

import json
import re
from difflib import get_close_matches
from typing import Any

from analysis.errors import InputError
from cspca.runner.config import RunningConfig
from cspca.runner.typed_paths import same_setting

_NEED_NO_REFERENCE = {
    *("_meta_", "imports", "initialize", "run", "finalize", "train", "validate", "train::trainer"),
    *("bundle_root", "device", "dataset_dir", "network_def", "evaluator", "postprocessing", "architecture"),
    *("save_execute_config", "is_not_rank0", "tracking_uri", "experiment_name", "run_name"),
}


def refuse_mistakes(config: RunningConfig) -> None:
    """Stop at a setting that is misspelt, or has no effect."""
    content, stored = config.content, list(config.stored_files())
    _refuse_unused_settings(content, stored)
    _refuse_idle_overrides(content, stored)


def refuse_idle_recipes(config: RunningConfig, chosen: str) -> None:
    """Stop at an override of a recipe other than the `chosen` one."""
    stored = [file["recipes"] for file in config.stored_files() if "recipes" in file]
    for name, recipe in config.content.get("recipes", {}).items():
        versions = [recipes[name] for recipes in stored if name in recipes]
        if name != chosen and versions and not any(same_setting(recipe, version) for version in versions):
            raise InputError(
                f"--recipes#{name} would have no effect, as this run uses the {chosen} recipe. "
                f"Add --recipe {name}"
            )


def _refuse_unused_settings(config: dict[str, Any], stored: list[dict[str, Any]]) -> None:
    """Those that nothing refers to."""
    # An override can replace the only reference to a setting, so the file as it was stored counts too.
    text = json.dumps([config, *stored], default=str).replace("#", "::")
    used = set(re.findall(r"[@%](\w+)", text)) | set(re.findall(r"[@%](\w+::\w+)", text)) | _NEED_NO_REFERENCE
    sections = [
        f"{section}::{key}" for section in ("frozen", "train", "validate") for key in config.get(section, ())
    ]
    recipes = [(f"recipes::{name}::", keys) for name, keys in config.get("recipes", {}).items()]
    read = set(re.findall(r"@settings\.(\w+)", text)) | {"fine_tune_slowdown"}
    used |= {prefix + key for prefix, _ in recipes for key in read}
    for name in [*config, *sections, *(prefix + key for prefix, keys in recipes for key in keys)]:
        if name not in used and "_desc" not in name:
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
        is_as_stored = not stored or any(same_setting(config.get(name), file.get(name)) for file in stored)
        if config.get(name) is not None and not is_as_stored:
            raise InputError(f"--{name} would have no effect: {reason}")
