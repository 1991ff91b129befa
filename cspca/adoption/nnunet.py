"""An nnU-Net v2 results folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from analysis.errors import InputError
from cspca.adoption.checkpoints import read_checkpoint
from cspca.adoption.nnunet_cases import trained_on, training_images
from cspca.adoption.nnunet_plans import ELSEWHERE, planned_configuration, planned_intake, planned_network
from cspca.adoption.source import (
    OWN_NETWORKS_ONLY,
    Choices,
    SourceModel,
    choose_channels,
    choose_folds,
    choose_outputs,
    stated_licence,
)
from cspca.data.images import read_volume
from cspca.data.layouts.common import read_json
from cspca.data.sources import Source
from cspca.networks.design import Design

logger = logging.getLogger(__name__)

_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth")


def read_nnunet(source: Path, choices: Choices) -> SourceModel | None:
    """`None` for a source of another kind."""
    if (folder := _results_folder(source)) is None:
        return None
    choices.refuse(OWN_NETWORKS_ONLY, folder)
    files = choose_folds(_checkpoints(folder, source), choices, folder)
    plans, dataset = read_json(folder / "plans.json"), read_json(folder / "dataset.json")
    checkpoint = read_checkpoint(next(iter(files.values())))
    configuration = planned_configuration(plans, checkpoint["init_args"]["configuration"], folder)
    names = dataset.get("channel_names") or dataset["modality"]
    channels = choose_channels(
        [names[key] for key in sorted(names, key=int)], choices.channels, folder / "dataset.json"
    )
    outputs, count, activation = _outputs(dataset["labels"])
    role, positive = choose_outputs(outputs, choices, folder / "dataset.json")
    network, arguments = planned_network(configuration, folder)
    if any(name.endswith("running_mean") for name in checkpoint["network_weights"]):  # nnUNetTrainerBN.
        arguments["norm_op"] = "torch.nn.BatchNorm3d"
    mirrors = list(checkpoint.get("inference_allowed_mirroring_axes") or ())
    images = training_images(folder, channels.index("t2w")) if "t2w" in channels else {}
    orientation = _orientation(plans, mirrors, images, choices, folder)
    folds = {file.absolute().parent: _fold_of(file) for file in files.values()}
    design = Design(
        name="nnunet_v2",
        network=network,
        arguments=arguments | {"input_channels": len(channels), "num_classes": count},
        intake=planned_intake(plans, configuration, channels, orientation, folder),
        folds=list(folds.values()),
        outputs=count,
        positive=positive,
        activation=activation,
        mirrors=mirrors,
        order_back=configuration["resampling_fn_probabilities_kwargs"]["order"],
        licence=stated_licence(folder, dataset.get("licence") or dataset.get("license")),
    )
    case_count = int(dataset.get("numTraining", 1))
    return SourceModel(
        design=design,
        role=role,
        files=list(files.values()),
        entry="network_weights",
        meanings=[outputs[output] for output in positive],
        trained_on=trained_on(folder, folds, set(images), case_count, choices.splits),
        case_count=case_count,
        images=images,
    )


def _results_folder(source: Path) -> Path | None:
    """From the folder itself, a fold or checkpoint in it, or a folder above that holds just one."""
    above = [source, *source.resolve().parents[: 1 + source.is_file()]]
    below = [folder for depth in range(1, 6) for folder in source.glob("*/" * depth)]
    for folders in (above, below):
        folders = [folder for folder in folders if any(folder.glob("fold_*")) or (folder / "all").is_dir()]
        if len(found := [folder for folder in folders if (folder / "plans.json").is_file()]) > 1:
            raise InputError(f"{source}: holds several models; name one:\n  " + "\n  ".join(map(str, found)))
        if found:
            return found[0]
        if any((folder / "plans.pkl").is_file() for folder in folders):
            raise InputError(f"{source}: is an nnU-Net v1 model, and only v2 can be adopted. {ELSEWHERE}")
    return None


def _checkpoints(folder: Path, source: Path) -> dict[str, Path]:
    if source.suffix == ".pth":
        return {source.resolve().parent.name.removeprefix("fold_"): source}
    files = {}
    for fold in [source] if source.name.startswith("fold_") else sorted(folder.glob("fold_*")):
        if file := next(filter(Path.is_file, (fold / name for name in _CHECKPOINTS)), None):
            files[fold.name.removeprefix("fold_")] = file
        else:
            logger.warning("%s has no %s, and is left out.", fold, " or ".join(_CHECKPOINTS))
    if not files:
        raise InputError(f"{folder}: no fold has a {' or '.join(_CHECKPOINTS)}")
    return files


def _outputs(labels: dict[str, Any]) -> tuple[dict[int, str], int, str]:
    """The names of the foreground outputs, the number of all outputs, and their activation."""
    values = {
        name: [int(part) for part in (value if isinstance(value, list) else [value])]
        for name, value in labels.items()
        if name != "ignore"
    }
    foreground = {name: parts for name, parts in values.items() if any(parts)}
    if any(len(parts) > 1 for parts in values.values()):
        return dict(enumerate(foreground)), len(foreground), "sigmoid"
    return {parts[0]: name for name, parts in foreground.items()}, len(values), "softmax"


def _fold_of(file: Path) -> int | None:
    """As the checkpoint says, since people rename `fold_all` to `fold_0`."""
    fold = str(read_checkpoint(file)["init_args"]["fold"])
    return int(fold) if fold.isdigit() else None


def _orientation(
    plans: dict[str, Any], mirrors: list[int], images: Mapping[str, Path], choices: Choices, folder: Path
) -> str | None:
    """That of the training files. A model that is mirrored along every axis can do without it."""
    if plans["image_reader_writer"].endswith("WithReorient"):
        choices.refuse(["orientation"], folder)
        return "RAS"
    if choices.orientation or len(mirrors) == 3:
        return choices.orientation
    if images:
        direction = read_volume(Source(images[min(images)]), "t2w").grid.direction
        return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(direction)
    raise InputError(
        f"{folder}: was not trained on every mirror image, so it needs scans turned like its training files, "
        "which are not here. Give the sides that their x, y and z run towards, as in --orientation LPS"
    )
