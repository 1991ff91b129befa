"""What a workflow really ran with. Any id can be overridden, so the recipe's values do not say."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from monai.transforms import Compose

from cspca.data.digests import text_digest
from cspca.networks.precision import has_fast_bfloat16
from cspca.workflows.inferer import FieldInferer
from cspca.workflows.launch import running_config, running_workflow
from cspca.workflows.transforms import RandModalityDropoutd, Scenariod
from cspca.workflows.typed_paths import PATH_SETTING

NO_EFFECT_ON_RESULT = {
    *("_meta_", "bundle_root", "dataset_dir", "output_dir", "cache_dir", "device", "num_workers"),
    *("backbone_bundle", "backbone_file", "feature_cache_gb"),
}
_MAX_CONFIG_BYTES = 12_000
_HIDDEN = "<left out>"
_QUOTED = re.compile(r"""(['"]).*?\1""")


def built(name: str) -> Any:
    """What the running workflow has made of the id `name`, if anything. Asking builds nothing."""
    workflow = running_workflow()
    return workflow and workflow.parser.ref_resolver.resolved_content.get(name)


def planned_epochs(recipe_epochs: int) -> int:
    workflow, name = running_workflow(), "train::trainer::max_epochs"
    return workflow.parser.get_parsed_content(name) if workflow and name in workflow.parser else recipe_epochs


def training_settings() -> dict[str, Any]:
    """The recipe's settings that the trainer itself can tell."""
    if (trainer := built("train::trainer")) is None:
        return {"epochs": 0} if running_workflow() else {}
    found = {
        "epochs": trainer.state.max_epochs,
        "learning_rate": trainer.optimizer.defaults.get("lr"),
        "batch_size": getattr(trainer.data_loader, "batch_size", None),
        "val_interval": built("val_interval"),
    }
    return {name: value for name, value in found.items() if _is_plain(value) and value is not None}


def modality_dropout(stated: float) -> float:
    if (dataset := built("train::dataset")) is None:
        return stated
    return max((each.prob for each in _transforms(dataset, RandModalityDropoutd)), default=0.0)


def scenario(stated: str) -> str:
    if (dataset := built("dataset")) is None:
        return stated
    spoilers = (each for each in _transforms(dataset, Scenariod) if each.fault != "ideal")
    return "+".join(f"{each.fault}_{each.sequence}" for each in spoilers) or "ideal"


def precision(device: torch.device | str | None) -> dict[str, str]:
    """`precision`, with "auto" settled for `device`."""
    for inferer in map(built, ("inferer", "train::inferer", "field_inferer")):
        if isinstance(inferer, FieldInferer):
            automatic = "bfloat16" if has_fast_bfloat16(torch.device(device or "cpu")) else "float32"
            return {"precision": automatic if inferer.precision == "auto" else inferer.precision}
    return {}


def starts_from_a_file() -> bool:
    """Whether an own network was given weights, which have seen patients that nothing here knows of."""
    definition = running_config().get("backbone_def")
    return isinstance(definition, dict) and definition.get("weights") is not None


def config() -> dict[str, Any]:
    """The config with its overrides, and numbers in place of references to them. It holds no path."""
    left_out = {*NO_EFFECT_ON_RESULT, "recipes"}
    described = _described({name: each for name, each in running_config().items() if name not in left_out})
    # It must fit in the weights, whatever a user has put in it.
    sizes = {name: len(json.dumps(each)) for name, each in described.items()}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if len(json.dumps(described)) > _MAX_CONFIG_BYTES:
            described[name] = {"sha256": text_digest(json.dumps(described[name]))[:12]}
    return described


def _transforms(dataset: Any, kind: type) -> Iterator[Any]:
    pending = [getattr(dataset, "transform", None)]
    while pending:
        if isinstance(transform := pending.pop(0), Compose):
            pending[:0] = transform.transforms
        elif isinstance(transform, kind):
            yield transform


def _described(node: Any, name: str = "") -> Any:
    if isinstance(node, dict):
        return {
            str(key): _described(each, f"{name}::{key}" if name else key)
            for key, each in node.items()
            if not PATH_SETTING.search(str(key)) and key != "_desc_"
        }
    if name.endswith("::data") and not isinstance(node, str):
        return _HIDDEN
    if isinstance(node, list | tuple):
        return [_described(each, f"{name}::{number}") for number, each in enumerate(node)]
    if not isinstance(node, str):
        return node if _is_plain(node) else type(node).__name__
    if not node.startswith(("@", "$")):
        return _HIDDEN if re.search(r"[/\\]", node) else node
    value = built(name)
    if value is not None and _is_plain(value) and node[1:] not in NO_EFFECT_ON_RESULT:
        return json.loads(json.dumps(value))
    return _QUOTED.sub(_HIDDEN, node)  # An expression may name a patient.


def _is_plain(value: Any) -> bool:
    """A number, or a shape's worth of them."""
    if isinstance(value, list | tuple):
        return 0 < len(value) <= 4 and all(map(_is_plain, value))
    return value is None or (type(value) in (bool, int, float) and math.isfinite(value))
