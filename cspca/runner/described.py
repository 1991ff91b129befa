"""What a workflow really ran with. Any id can be overridden, so the recipe's values do not say."""

import json
import math
import re
from typing import Any

from cspca.data.digests import text_digest
from cspca.runner.config import RunningConfig
from cspca.runner.typed_paths import PATH_SETTING

NO_EFFECT_ON_RESULT = {
    *("_meta_", "bundle_root", "dataset_dir", "output_dir", "cache_dir", "device", "num_workers"),
    *("backbone_bundle", "backbone_file", "feature_cache_gb"),
}
_SET_BY_EACH_BUNDLE = {"bundle_root", "device", "weights", "architecture"}
_MAX_CONFIG_BYTES = 12_000
_HIDDEN = "<left out>"
_QUOTED = re.compile(r"""(['"]).*?\1""")


def trainer_settings(config: RunningConfig) -> dict[str, Any]:
    """The recipe's settings that the trainer itself can tell."""
    if (trainer := config.built("train::trainer")) is None:
        return {"epochs": 0} if config.folder else {}
    found = {
        "epochs": trainer.state.max_epochs,
        "learning_rate": trainer.optimizer.defaults.get("lr"),
        "batch_size": getattr(trainer.data_loader, "batch_size", None),
        "val_interval": config.built("val_interval"),
    }
    return {name: value for name, value in found.items() if _is_plain(value) and value is not None}


def described_config(config: RunningConfig) -> dict[str, Any]:
    """The config with its overrides, and numbers in place of references to them. It holds no path."""
    left_out = {*NO_EFFECT_ON_RESULT, "recipes"}
    described = _described(
        config, {name: node for name, node in config.content.items() if name not in left_out}
    )
    # It must fit in the weights, whatever a user has put in it.
    sizes = {name: len(json.dumps(part)) for name, part in described.items()}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if len(json.dumps(described)) > _MAX_CONFIG_BYTES:
            described[name] = {"sha256": text_digest(json.dumps(described[name]))[:12]}
    return described


def network_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that defines a network of the user's own, less the file that it started from."""
    definition = config.get("backbone_def")
    if not isinstance(definition, dict) or str(definition.get("_target_")).endswith(".build_backbone"):
        return {}
    needed = {"backbone_def": {k: v for k, v in definition.items() if k not in ("weights", "weights_key")}}
    while True:
        text = json.dumps(needed, default=str)
        wanted = {"backbone", "imports", *re.findall(r"[@%](\w+)", text)} - _SET_BY_EACH_BUNDLE
        if not (further := wanted & config.keys() - needed.keys()):
            return json.loads(text)
        needed |= {name: config[name] for name in sorted(further)}


def _described(config: RunningConfig, node: Any, name: str = "") -> Any:
    if isinstance(node, dict):
        return {
            str(key): _described(config, child, f"{name}::{key}" if name else key)
            for key, child in node.items()
            if not PATH_SETTING.search(str(key)) and not str(key).startswith("_desc")
        }
    if name.endswith("::data") and not isinstance(node, str):
        return _HIDDEN
    if isinstance(node, list | tuple):
        return [_described(config, child, f"{name}::{number}") for number, child in enumerate(node)]
    if not isinstance(node, str):
        return node if _is_plain(node) else type(node).__name__
    if not node.startswith(("@", "$")):
        return _HIDDEN if re.search(r"[/\\]", node) else node
    value = config.built(name)
    if value is not None and _is_plain(value) and node[1:] not in NO_EFFECT_ON_RESULT:
        return json.loads(json.dumps(value))
    return _QUOTED.sub(_HIDDEN, node)  # An expression may name a patient.


def _is_plain(value: Any) -> bool:
    """A number, or a shape's worth of them."""
    if isinstance(value, list | tuple):
        return 0 < len(value) <= 4 and all(map(_is_plain, value))
    return value is None or (type(value) in (bool, int, float) and math.isfinite(value))
