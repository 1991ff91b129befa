"""A MONAI bundle or config, the model zoo's `prostate_mri_anatomy` among them. Nothing in it is evaluated."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.bundle import ConfigParser

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.adoption.monai_steps import NORMALISATIONS, named_steps, transform_steps
from cspca.adoption.patients import read_splits
from cspca.adoption.source import (
    BACKBONE,
    Choices,
    SourceModel,
    choose_channels,
    choose_outputs,
    stated_licence,
)
from cspca.data.intake import Intake
from cspca.data.layouts.common import read_json
from cspca.networks.design import Design
from cspca.networks.foreign import MONAI_NETWORKS

_SUFFIXES = (".json", ".yaml", ".yml")
_LEAVE_VOXELS_ALONE = ("LoadImage", "EnsureChannelFirst", "AddChannel", "EnsureType", "ToTensor", "ToDevice")
_ANATOMY = "prostate_mri_anatomy"
_ANATOMY_NETWORK = {
    "in_channels": 1,
    "out_channels": 3,
    "num_res_units": 4,
    "channels": [16, 32, 64, 128, 256, 512],
}
_ANATOMY_TRIM = (0.2, 108)
"""Its training scans had lost a fifth from each side, which left about this many millimetres."""
_FOLLOWED_ONLY_AS: dict[str, dict[str, Any]] = {
    "Spacing": {"diagonal": False, "align_corners": False, "scale_extent": False, "padding_mode": "border"}
    | {"min_pixdim": None, "max_pixdim": None},
    "LoadImage": {"reverse_indexing": False},
    "SlidingWindowInferer": {"sigma_scale": 0.125, "padding_mode": "constant", "cval": 0},
}
_ORDERS = {"nearest": 0, "bilinear": 1, "trilinear": 1}
_NEEDED = {
    "normalisation": f"--normalisation, from {NORMALISATIONS}",
    "spacing_mm": "--spacing_mm A B C, in the order of the network's axes",
    "orientation": "--orientation, the sides that those axes run towards, like RAS",
    "window": "--window A B C, the voxels that it takes at once",
}


def read_monai(source: Path, choices: Choices) -> SourceModel | None:
    """`None` for a source of another kind."""
    places = [source, *(source / f"configs/inference{suffix}" for suffix in _SUFFIXES)]
    if not (file := next((path for path in places if path.suffix in _SUFFIXES and path.is_file()), None)):
        return None
    choices.refuse(["folds"], file)
    config, root = _Config(file), file.parent.parent if file.parent.name == "configs" else file.parent
    definition = config.get("backbone_def") or config.get("network_def") or config.get("network")
    if not isinstance(definition, dict):
        raise InputError(f"{file}: defines no network under network_def, network or backbone_def")
    own = definition if _class_of(definition) == "OwnNetwork" else {}
    network, arguments = _network(own["network"] if own else definition, file)
    metadata = read_json(path) if (path := file.with_name("metadata.json")).is_file() else {}
    inputs = _names(metadata, "inputs", arguments.get("in_channels", 1))
    outputs = _names(metadata, "outputs", arguments.get("out_channels", 2))
    is_anatomy = (
        _ANATOMY_NETWORK.items() <= arguments.items()
        and "prostate" in f"{root.resolve().name} {metadata}".lower()
    )
    if is_anatomy:
        inputs, outputs = ["t2w"], ["background", "central gland", "peripheral zone"]
    if own:
        inputs = list(own.get("channels", SEQUENCES))
        choices = replace(choices, role=choices.role or BACKBONE)
    activation = choices.activation or (
        "sigmoid" if len(outputs) == 1 or _ends_in_sigmoid(config) else "softmax"
    )
    names = {
        output: name
        for output, name in enumerate(outputs)
        if len(outputs) == 1 or ((output or activation == "sigmoid") and name.lower() != "background")
    }
    if len(outputs) == 1 and activation == "softmax":
        raise InputError(f"{file}: a network with one output needs --activation sigmoid")
    role, positive = choose_outputs(names, choices, file)
    channels = choose_channels(inputs, choices.channels, file)
    _check_settings(inferer := config.get("inferer") or {}, file)
    intake = _intake(config, inferer, channels, choices, slices_first=bool(own))
    files = list(choices.weights or [root / own.get("weights", "models/model.pt")])
    if absent := [path for path in files if not path.is_file()]:
        raise InputError(f"{absent[0]}: there are no weights here; name their file with --weights")
    trained_on = read_splits(choices.splits) if choices.splits else []
    if choices.splits and len(trained_on) != len(files):
        raise InputError(
            f"{choices.splits}: has {len(trained_on)} folds, and there are weights for {len(files)}. "
            "Keep only their entries, in the order of --weights"
        )
    folds: list[int | None] = [*range(len(files))] if choices.splits or len(files) > 1 else [None]
    design = Design(
        name=_ANATOMY if is_anatomy else f"monai_{network.lower()}",
        network=network,
        arguments=arguments,
        intake=replace(intake, trim=_ANATOMY_TRIM) if is_anatomy else intake,
        folds=folds,
        outputs=len(outputs),
        positive=positive,
        activation=activation,
        overlap=float(inferer.get("overlap", 0.25)),
        gaussian=inferer.get("mode") == "gaussian",
        mirrors=[],
        licence=stated_licence(root) if metadata else "",
    )
    return SourceModel(
        design=design,
        role=role,
        files=files,
        entry=own.get("weights_key"),
        meanings=[names[output] for output in positive],
        decoder_layers=own.get("decoder_layers"),
        trained_on=trained_on,
    )


class _Config:
    """Follows references. Expressions stay text, and so does a reference that leads out of the file."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self.parser = ConfigParser(ConfigParser.load_config_file(file), globals=False)
        except Exception as error:  # JSON and YAML each have their own.
            raise InputError(f"{file}: cannot be read as a config ({error})") from error

    def get(self, name: str) -> Any:
        return self._followed(self.parser.get(name))

    def _followed(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self._followed(value) for key, value in node.items()}
        if isinstance(node, list):
            return [self._followed(value) for value in node]
        if not isinstance(node, str) or not node.startswith(("@", "%")):
            return node
        return self.get(node[1:]) if node[1:] in self.parser else f"${node}"


def _class_of(node: Any) -> str:
    """A transform's dictionary version has the same name as the plain one."""
    target = str(node.get("_target_") if isinstance(node, dict) else node)
    name = target.rpartition(".")[2] if target.startswith(("monai.", "cspca.")) else target
    return name if name in MONAI_NETWORKS else re.sub(r"(d|D|Dict)$", "", name)


def _network(definition: dict[str, Any], file: Path) -> tuple[str, dict[str, Any]]:
    if (name := _class_of(definition)) not in MONAI_NETWORKS:
        raise InputError(
            f"{file}: its network is {name}, and only MONAI's {', '.join(MONAI_NETWORKS)} can be adopted. "
            "Any other can be wrapped in cspca.networks.OwnNetwork, or come in by `cspca import-maps`"
        )
    arguments = {key: value for key, value in definition.items() if not key.startswith("_")}
    _check_settings(definition, file)
    if arguments.get("spatial_dims", 3) != 3:
        raise InputError(f"{file}: is a 2D model. Bring its probability maps in with `cspca import-maps`")
    return name, arguments


def _check_settings(node: dict[str, Any], file: Path) -> None:
    """Refuse those that would be misread, or passed over."""
    name = _class_of(node)
    for key, value in node.items():
        if (
            "device" not in key
            and key not in ("keys", "dtype", "_desc_")
            and re.search(r"""['"]\$""", repr(value))
        ):
            raise InputError(f"{file}: {name}'s {key} is an expression; write out its value")
    for key, usual in _FOLLOWED_ONLY_AS.get(name, {}).items():
        if np.ravel(node.get(key, usual))[0] != usual:
            raise InputError(f"{file}: {name}'s {key} is {node[key]!r}, and only {usual!r} can be followed")


def _names(metadata: dict[str, Any], side: str, count: int) -> list[str]:
    described: Any = next(iter(metadata.get("network_data_format", {}).get(side, {}).values()), {})
    names = described.get("channel_def", {})
    return [str(names.get(str(number), "unnamed")) for number in range(count)]


def _transforms(config: _Config, name: str) -> list[Any]:
    node = config.get(name) or []
    listed = node.get("transforms", [node]) if isinstance(node, dict) else node
    return [step for step in (listed if isinstance(listed, list) else [listed]) if not _is_disabled(step)]


def _is_disabled(node: Any) -> bool:
    return isinstance(node, dict) and str(node.get("_disabled_")).lower() == "true"


def _ends_in_sigmoid(config: _Config) -> bool:
    steps = _transforms(config, "postprocessing")
    sigmoids = [step.get("sigmoid") for step in steps if _class_of(step) == "Activations"]
    if any(isinstance(node, str) for node in (*steps, *sigmoids)):
        raise InputError(f"{config.file}: its postprocessing is an expression; give --activation")
    return any(sigmoids)


def _mode(spacing: dict[str, Any]) -> Any:
    """The image's, which comes before the label's."""
    return np.ravel(spacing.get("mode", "bilinear"))[0]


def _intake(
    config: _Config, inferer: dict[str, Any], channels: tuple[str, ...], choices: Choices, slices_first: bool
) -> Intake:
    """What the options give takes the place of what the config does."""
    stated: dict[str, Any] = {
        "window": inferer.get("roi_size"),
        "orientation": "LPS" if slices_first else None,
    }
    steps: dict[str, list[Any]] = {"before_resampling": [], "after_resampling": []}
    for node in _transforms(config, "preprocessing"):
        name, stage = _class_of(node), "after_resampling" if "spacing_mm" in stated else "before_resampling"
        keys = str(node.get("keys", "image")) if isinstance(node, dict) else ""
        if keys in ("label", "['label']"):
            continue
        _check_settings(node if keys else {}, config.file)
        if name in _LEAVE_VOXELS_ALONE:
            continue
        if name == "Orientation":
            stated["orientation"] = node["axcodes"]
            if "spacing_mm" in stated:  # That was along a file's x, y and z.
                stored = np.broadcast_to(stated["spacing_mm"], 3)
                stated["spacing_mm"] = [stored["LRPAIS".index(side) // 2] for side in node["axcodes"]]
        elif name == "Spacing" and stage == "before_resampling" and (mode := _mode(node)) in _ORDERS:
            stated |= {"spacing_mm": node["pixdim"], "order": _ORDERS[mode]}
        elif (scaling := transform_steps(name, node, len(channels)) if keys else None) is not None:
            steps[stage] += scaling
            stated["normalisation"] = True
        elif choices.normalisation is None or "Intensity" not in name:
            raise InputError(
                f"{config.file}: the preprocessing step {name}, as it is set there, cannot be followed. Take "
                "it out if the model can do without it, or bring its maps in with `cspca import-maps`"
            )
    if choices.normalisation:
        steps = {"after_resampling": named_steps(choices.normalisation, len(channels))}
    stated |= {name: value for name in _NEEDED if (value := getattr(choices, name))}
    if lacking := [hint for name, hint in _NEEDED.items() if not stated.get(name)]:
        raise InputError(
            f"{config.file}: does not say how the network's input is made. Give\n  " + "\n  ".join(lacking)
        )
    del stated["normalisation"]
    for name, kind in (("spacing_mm", float), ("window", int)):
        stated[name] = np.broadcast_to(stated[name], 3).astype(kind).tolist()
    transpose = (0, 1, 2) if slices_first else (2, 1, 0)
    return Intake(framework="monai", channels=channels, transpose=transpose, **stated, **steps)  # type: ignore[arg-type]
