"""An nnU-Net v2 results folder."""

import logging
import os
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from cspca.adoption.checkpoints import read_checkpoint
from cspca.adoption.patients import read_splits
from cspca.adoption.source import (
    OWN_NETWORKS_ONLY,
    Choices,
    SourceModel,
    choose_channels,
    choose_folds,
    choose_outputs,
    stated_licence,
)
from cspca.data.intake import Intake
from cspca.data.layouts.common import read_json
from cspca.data.scaling import Step
from cspca.data.sources import image_stem
from cspca.networks.design import Design
from cspca.networks.foreign import NNUNET_NETWORKS

logger = logging.getLogger(__name__)

_ELSEWHERE = "Predict with nnU-Net itself, and bring its probability maps in with `cspca import-maps`"
_CHECKPOINTS = ("checkpoint_final.pth", "checkpoint_best.pth")
_STANDARD = {
    "preprocessor_name": "DefaultPreprocessor",
    "label_manager": "LabelManager",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
}


def read_nnunet(source: Path, choices: Choices) -> SourceModel | None:
    """`None` for a source of another kind."""
    if (folder := _results_folder(source)) is None:
        return None
    choices.refuse(OWN_NETWORKS_ONLY, folder)
    files = choose_folds(_checkpoints(folder, source), choices, folder)
    plans, dataset = read_json(folder / "plans.json"), read_json(folder / "dataset.json")
    checkpoint = read_checkpoint(next(iter(files.values())))
    configuration = _configuration(plans, checkpoint["init_args"]["configuration"], folder)
    names = dataset.get("channel_names") or dataset["modality"]
    channels = choose_channels(
        [names[key] for key in sorted(names, key=int)], choices.channels, folder / "dataset.json"
    )
    outputs, count, activation = _outputs(dataset["labels"])
    role, positive = choose_outputs(outputs, choices, folder / "dataset.json")
    network, arguments = _network(configuration, folder)
    if any(name.endswith("running_mean") for name in checkpoint["network_weights"]):  # nnUNetTrainerBN.
        arguments["norm_op"] = "torch.nn.BatchNorm3d"
    design = Design(
        name="nnunet_v2",
        network=network,
        arguments=arguments | {"input_channels": len(channels), "num_classes": count},
        intake=_intake(plans, configuration, channels, choices, folder),
        folds=[int(fold) if fold.isdigit() else None for fold in files],
        outputs=count,
        positive=positive,
        activation=activation,
        mirrors=list(checkpoint.get("inference_allowed_mirroring_axes") or ()),
        order_back=configuration["resampling_fn_probabilities_kwargs"]["order"],
        licence=stated_licence(folder, dataset.get("licence") or dataset.get("license")),
    )
    images = _training_images(folder, plans["dataset_name"], channels, choices)
    return SourceModel(
        design=design,
        role=role,
        files=list(files.values()),
        entry="network_weights",
        meanings=[outputs[output] for output in positive],
        trained_on=_trained_on(folder, plans["dataset_name"], dataset, design.folds, images, choices),
        images=images,
    )


def _results_folder(source: Path) -> Path | None:
    """From the folder itself, a fold or checkpoint in it, or a folder above that holds just one."""
    above = [source, *source.resolve().parents[: 1 + source.is_file()]]
    below = [folder for depth in range(1, 5) for folder in source.glob("*/" * depth)]
    for folders in (above, below):
        folders = [folder for folder in folders if any(folder.glob("fold_*")) or (folder / "all").is_dir()]
        if len(found := [folder for folder in folders if (folder / "plans.json").is_file()]) > 1:
            raise InputError(f"{source}: holds several models; name one:\n  " + "\n  ".join(map(str, found)))
        if found:
            return found[0]
        if any((folder / "plans.pkl").is_file() for folder in folders):
            raise InputError(f"{source}: is an nnU-Net v1 model, and only v2 can be adopted. {_ELSEWHERE}")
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


def _configuration(plans: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    lineage = [name]
    while (parent := plans["configurations"][lineage[-1]].get("inherits_from")) and parent not in lineage:
        lineage.append(parent)
    configuration = {
        key: value for part in lineage[::-1] for key, value in plans["configurations"][part].items()
    }
    if len(configuration["patch_size"]) != 3:
        raise InputError(f"{folder}: is a 2D model, and only 3D ones can be adopted. {_ELSEWHERE}")
    if configuration.get("previous_stage"):
        raise InputError(f"{folder}: is a cascade model, which cannot be adopted. {_ELSEWHERE}")
    unusual: list[Any] = [
        (key, (plans | configuration).get(key, usual), usual) for key, usual in _STANDARD.items()
    ]
    unusual += [
        (f"{key}_kwargs' order_z", configuration[f"{key}_kwargs"].get("order_z", 0), 0)
        for key in ("resampling_fn_data", "resampling_fn_probabilities")
    ]
    for key, value, usual in unusual:
        if value != usual:
            raise InputError(f"{folder}: its {key} is {value!r}; only {usual!r} is followed. {_ELSEWHERE}")
    return configuration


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


def _network(configuration: dict[str, Any], folder: Path) -> tuple[str, dict[str, Any]]:
    if architecture := configuration.get("architecture"):
        package, _, name = architecture["network_class_name"].rpartition(".")
        if name not in NNUNET_NETWORKS or not package.startswith("dynamic_network_architectures."):
            raise InputError(
                f"{folder}: its network is {package}.{name}, and only nnU-Net's own "
                f"{' and '.join(NNUNET_NETWORKS)} can be adopted. {_ELSEWHERE}"
            )
        return name, dict(architecture["arch_kwargs"])
    name, depths = configuration["UNet_class_name"], configuration["n_conv_per_stage_encoder"]
    first, most = configuration["UNet_base_num_features"], configuration["unet_max_num_features"]
    return name, {  # Plans from before version 2.3 leave the rest to the code.
        "n_stages": len(depths),
        "features_per_stage": [min(first * 2**stage, most) for stage in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage" if name == "PlainConvUNet" else "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_op": "torch.nn.Conv3d",
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }


def _intake(
    plans: dict[str, Any],
    configuration: dict[str, Any],
    channels: tuple[str, ...],
    choices: Choices,
    folder: Path,
) -> Intake:
    signals = plans["foreground_intensity_properties_per_channel"]
    schemes = zip(configuration["normalization_schemes"], configuration["use_mask_for_norm"], strict=True)
    steps = [
        Step(rule, (channel,), tuple(numbers))
        for channel, (scheme, in_body) in enumerate(schemes)
        for rule, *numbers in _steps(scheme, in_body, signals[str(channel)], folder)
    ]
    reorients = plans["image_reader_writer"].endswith("WithReorient")
    choices.refuse(["orientation"] * reorients, folder)
    orientation = "RAS" if reorients else choices.orientation
    stored_mm = dict(
        zip(plans["transpose_forward"], plans["original_median_spacing_after_transp"], strict=True)
    )
    if not orientation and max(stored_mm.values()) > 1.5 * stored_mm[0]:
        raise InputError(
            f"{folder}: its training files did not have their slices along z. Give the sides that their x, y "
            "and z run towards, as in --orientation SPL"
        )
    adc = signals[str(channels.index("adc"))]["median"] if "adc" in channels else 1000
    resampling = configuration["resampling_fn_data_kwargs"]
    return Intake(
        framework="nnunet",
        channels=channels,
        spacing_mm=configuration["spacing"],
        window=configuration["patch_size"],
        orientation=orientation,
        transpose=plans["transpose_forward"],
        before_resampling=tuple(steps),
        order=resampling["order"],
        separate_slices=resampling.get("force_separate_z"),
        adc_unit=1e6 if 0 < adc < 0.03 else 1e3 if 0 < adc < 30 else 1.0,
    )


def _steps(scheme: str, in_body: bool, signal: dict[str, float], folder: Path) -> list[tuple[Any, ...]]:
    known: dict[str, list[tuple[Any, ...]]] = {
        "ZScoreNormalization": [("z_score_in_body" if in_body else "z_score",)],
        "CTNormalization": [
            ("clip", signal["percentile_00_5"], signal["percentile_99_5"]),
            ("linear", signal["mean"], signal["std"]),
        ],
        "RescaleTo01Normalization": [("stretch_percentiles", 0, 100, 0, 1)],
        "NoNormalization": [],
    }
    if scheme not in known:
        raise InputError(
            f"{folder}: its normalisation {scheme!r} is not one of {', '.join(known)}. {_ELSEWHERE}"
        )
    return known[scheme]


def _dataset_folders(folder: Path, kind: str, name: str) -> list[Path]:
    """Where the environment says, and beside the results. A namesake of another dataset does not count."""
    beside = [
        root / f"{prefix}{kind}" for root in folder.resolve().parents[2:3] for prefix in ("nnUNet_", "")
    ]
    files = [Path(root, name, "dataset.json") for root in (os.environ.get(f"nnUNet_{kind}"), *beside) if root]
    own = read_json(folder / "dataset.json")
    return [file.parent for file in files if file.is_file() and read_json(file) == own]


def _training_images(folder: Path, name: str, channels: tuple[str, ...], choices: Choices) -> dict[str, Path]:
    if choices.dataset or "t2w" not in channels:
        return {}
    ending = f"_{channels.index('t2w'):04}"
    files = (
        file for raw in _dataset_folders(folder, "raw", name)[::-1] for file in raw.glob("imagesTr/[!.]*")
    )
    stems = ((image_stem(file) or "", file) for file in files)
    return {stem.removesuffix(ending): file for stem, file in stems if stem.endswith(ending)}


def _trained_on(
    folder: Path,
    name: str,
    dataset: dict[str, Any],
    folds: list[int | None],
    images: dict[str, Path],
    choices: Choices,
) -> list[list[str]]:
    """By the splits. Without them, each fold's validation outputs may still name every case."""
    places = [
        place / "splits_final.json" for place in (folder, *_dataset_folders(folder, "preprocessed", name))
    ]
    if file := choices.splits or next(filter(Path.is_file, places), None):
        return read_splits(file, folds)
    validated = {
        fold.name: {stem for file in fold.glob("validation/[!.]*") if (stem := image_stem(file))}
        for fold in folder.glob("fold_*")
    }
    everyone = set(images).union(*validated.values())
    left_out = [set() if fold is None else validated.get(f"fold_{fold}") or None for fold in folds]
    if len(everyone) < dataset.get("numTraining", 1) or None in left_out:
        return []
    return [sorted(everyone - (cases or set())) for cases in left_out]
