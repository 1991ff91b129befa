"""What an nnU-Net's plans say of its network and of its input."""

from pathlib import Path
from typing import Any

from analysis.errors import InputError
from cspca.data.intake import Intake
from cspca.data.scaling import Step
from cspca.networks.foreign import NNUNET_NETWORKS

ELSEWHERE = "Predict with nnU-Net itself, and bring its probability maps in with `cspca import-maps`"
_STANDARD = {
    "preprocessor_name": "DefaultPreprocessor",
    "label_manager": "LabelManager",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
}


def planned_configuration(plans: dict[str, Any], name: str, folder: Path) -> dict[str, Any]:
    """With all that it inherits. One that cannot be followed is refused."""
    lineage = [name]
    while (parent := plans["configurations"][lineage[-1]].get("inherits_from")) and parent not in lineage:
        lineage.append(parent)
    configuration = {
        key: value for part in lineage[::-1] for key, value in plans["configurations"][part].items()
    }
    if len(configuration["patch_size"]) != 3:
        raise InputError(f"{folder}: is a 2D model, and only 3D ones can be adopted. {ELSEWHERE}")
    if configuration.get("previous_stage"):
        raise InputError(f"{folder}: is a cascade model, which cannot be adopted. {ELSEWHERE}")
    unusual: list[Any] = [
        (key, (plans | configuration).get(key, usual), usual) for key, usual in _STANDARD.items()
    ]
    unusual += [
        (f"{key}_kwargs' order_z", configuration[f"{key}_kwargs"].get("order_z", 0), 0)
        for key in ("resampling_fn_data", "resampling_fn_probabilities")
    ]
    for key, value, usual in unusual:
        if value != usual:
            raise InputError(f"{folder}: its {key} is {value!r}; only {usual!r} is followed. {ELSEWHERE}")
    return configuration


def planned_network(configuration: dict[str, Any], folder: Path) -> tuple[str, dict[str, Any]]:
    """The name of its class, and the arguments."""
    if architecture := configuration.get("architecture"):
        package, _, name = architecture["network_class_name"].rpartition(".")
        if name not in NNUNET_NETWORKS or not package.startswith("dynamic_network_architectures."):
            raise InputError(
                f"{folder}: its network is {package}.{name}, and only nnU-Net's own "
                f"{' and '.join(NNUNET_NETWORKS)} can be adopted. {ELSEWHERE}"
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


def planned_intake(
    plans: dict[str, Any],
    configuration: dict[str, Any],
    channels: tuple[str, ...],
    orientation: str | None,
    folder: Path,
) -> Intake:
    """`orientation` is that of the training files, if it is known."""
    signals = plans["foreground_intensity_properties_per_channel"]
    schemes = zip(configuration["normalization_schemes"], configuration["use_mask_for_norm"], strict=True)
    steps = [
        Step(rule, (channel,), tuple(numbers))
        for channel, (scheme, in_body) in enumerate(schemes)
        for rule, *numbers in _steps(scheme, in_body, signals[str(channel)], folder)
    ]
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
            f"{folder}: its normalisation {scheme!r} is not one of {', '.join(known)}. {ELSEWHERE}"
        )
    is_z_scored = signal["percentile_00_5"] < -0.1 * abs(signal["percentile_99_5"])
    if scheme in ("CTNormalization", "NoNormalization") and (is_z_scored or 0.03 < signal["max"] <= 1):
        raise InputError(
            f"{folder}: a channel with {scheme} runs from {signal['percentile_00_5']:.2g} to "
            f"{signal['percentile_99_5']:.2g}, so the training files were scaled before nnU-Net read them, "
            f"by steps that it has not stored. {ELSEWHERE}"
        )
    return known[scheme]
