"""The weights folder of the PI-CAI challenge's baseline U-Net."""

from pathlib import Path

from analysis.errors import InputError
from cspca.adoption.patients import read_splits
from cspca.adoption.source import (
    BACKBONE,
    OWN_NETWORKS_ONLY,
    Choices,
    SourceModel,
    choose_folds,
    stated_licence,
)
from cspca.data.intake import Intake
from cspca.data.scaling import Step
from cspca.networks.design import Design
from cspca.networks.unet import STRIDES, WIDTHS

_FILES = "unet_F[0-9].pt"


def read_picai(source: Path, choices: Choices) -> SourceModel | None:
    """`None` for a source of another kind."""
    found = [source] if source.match(_FILES) else [*source.glob(_FILES), *source.glob(f"weights/{_FILES}")]
    if not found:
        return None
    choices.refuse([*OWN_NETWORKS_ONLY, "channels", "labels", "orientation"], source)
    if choices.role not in (None, BACKBONE):
        raise InputError(f"{source}: the PI-CAI baseline finds lesions, and can only be the {BACKBONE}")
    files = choose_folds({file.stem[-1]: file for file in found}, choices, source)
    folds: list[int | None] = [int(fold) for fold in files]
    folder = found[0].resolve().parent
    steps = [
        step
        for channel in range(3)
        for step in (Step("clip_percentiles", (channel,), (0.5, 99.5)), Step("z_score", (channel,)))
    ]
    design = Design(
        name="picai_unet",
        network="UNet",
        arguments={
            "spatial_dims": 3,
            "in_channels": 3,
            "out_channels": 2,
            "channels": WIDTHS,
            "strides": STRIDES,
        },
        intake=Intake(
            framework="picai",
            channels=("t2w", "adc", "hbv"),
            spacing_mm=(3.0, 0.5, 0.5),
            window=(20, 256, 256),
            orientation="LPS",  # As the challenge's files are stored.
            after_resampling=tuple(steps),
        ),
        folds=folds,
        outputs=2,
        positive=[1],
        activation="sigmoid",
        averages_probabilities=True,
        gaussian=False,
        mirrors=[2],
        smoothing=1.5,
        order_back=3,
        licence=stated_licence(folder) or stated_licence(folder.parent) * (folder.name == "weights"),
    )
    return SourceModel(
        design=design,
        role=BACKBONE,
        files=list(files.values()),
        entry="model_state_dict",
        meanings=["csPCa"],
        trained_on=read_splits(choices.splits, folds) if choices.splits else [],
    )
