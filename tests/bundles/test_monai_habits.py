"""What a MONAI user tries first: other losses and transforms, MetaTensors, and the usual trackers."""

import json
import sqlite3
from contextlib import chdir, closing

import monai.bundle
import numpy as np
import pandas as pd
import pytest
import torch
from monai import losses
from monai.data import MetaTensor
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from analysis.errors import InputError
from cspca.networks import BACKBONES, RefinedNetwork, build_backbone
from cspca.workflows.losses import for_trainer
from cspca.workflows.transforms import PADDING
from tests.bundles.site import QUICK, refused

TALL = {"recipes#demo#field": [32, 16, 16], "recipes#demo#spacing_mm": [4, 5, 5]}
"""More slices than any phantom has, so every field is padded."""


@pytest.mark.parametrize("name", BACKBONES)
def test_every_network_takes_a_meta_tensor(name):
    network, image = RefinedNetwork(build_backbone(name)).eval(), torch.randn(1, 3, 8, 32, 32)
    with torch.no_grad():
        for part in (network, network.backbone):
            assert torch.equal(part(MetaTensor(image)), part(image))


@pytest.mark.parametrize(
    "loss",
    [
        losses.DiceCELoss(softmax=True, to_onehot_y=True),
        losses.DiceFocalLoss(sigmoid=True),
        losses.TverskyLoss(softmax=True, to_onehot_y=True, include_background=False),
        losses.GeneralizedDiceLoss(softmax=True),
        losses.FocalLoss(to_onehot_y=True, use_softmax=True),
        losses.HausdorffDTLoss(softmax=True, to_onehot_y=True),
        losses.DeepSupervisionLoss(losses.DiceCELoss(softmax=True, to_onehot_y=True)),
        torch.nn.CrossEntropyLoss(),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_any_loss_learns_from_the_scan_and_not_from_its_padding(loss):
    label = torch.zeros(2, 1, 6, 8, 8, dtype=torch.int8)
    label[:, :, 2:4, 2:5, 2:5], label[:, :, 5] = 1, PADDING
    logits = torch.zeros(2, 2, 6, 8, 8, requires_grad=True)
    for_trainer(loss)([logits, logits[..., ::2, ::2]], label).backward()
    assert logits.grad[:, 1, 3, 3, 3].max() < 0
    assert not logits.grad[:, :, 5].any()


def test_a_loss_that_wants_probabilities_is_refused():
    with pytest.raises(InputError, match="DiceCELoss would take logits for probabilities"):
        for_trainer(losses.DiceCELoss())


def test_another_loss_and_an_appended_transform_train_on_padded_scans(site, cohort):
    overlay = {
        "loss": {"_target_": "DiceCELoss", "softmax": True, "to_onehot_y": True},
        "+train#preprocessing#transforms": [
            {"_target_": "RandAffined", "keys": ["image", "label"], "prob": 1, "rotate_range": 0.2}
        ],
    }
    (site.folder / "mine.json").write_text(json.dumps(overlay))
    with chdir(site.folder):
        for bundle, settings in {"backbone_a2": TALL, "p2a_refine": {}}.items():
            configs = [site.config(bundle, "train"), "mine.json"]
            monai.bundle.run(config_file=configs, dataset_dir=cohort, **QUICK, **settings)
            assert 0 < pd.read_csv(site.folder / "runs" / bundle / "train/metrics.csv")["loss"].iloc[-1] < 10


def test_training_draws_its_curves_and_sample_predictions(trained):
    for bundle in ("backbone_a2", "p2a_refine", "p2b_evidence"):
        assert np.array(Image.open(trained.folder / "runs" / bundle / "train/curves.png")).std() > 0
    pixels = np.array(
        Image.open(trained.folder / "runs/backbone_a2/train/samples.png").convert("RGB")
    ).astype(int)
    assert (pixels[..., 1] - pixels[..., 0] > 150).any(), "a lesion is outlined in green"


@pytest.mark.parametrize("bundle", ["backbone_a2", "p2b_evidence"])
def test_tensorboard_and_mlflow_get_what_the_table_has(site, cohort, bundle):
    settings = {"tensorboard": "true", "tracking": "mlflow", "output_dir": "logs/2024_01"}
    done = site.shell(bundle, "train", dataset_dir=cohort, **QUICK, **settings)
    assert done.returncode == 0, done.stderr
    folder = site.folder / "logs/2024_01"
    row = pd.read_csv(folder / "metrics.csv").iloc[-1].filter(["loss", "tune_auroc", "tune_mae"]).dropna()
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert {name: events.Scalars(name)[-1].value for name in row.index} == pytest.approx(dict(row))
    with closing(sqlite3.connect(folder / "mlruns.db")) as database:
        logged = dict(database.execute("select key, value from latest_metrics"))
    assert {name: logged[name] for name in row.index} == pytest.approx(dict(row))
    assert "train_loss" in logged


def test_an_override_of_another_recipe_is_refused(site, cohort):
    with refused("--recipes#robust would have no effect, as this run uses the demo recipe"):
        site.run("backbone_a2", "train", dataset_dir=cohort, **QUICK, **{"recipes#robust#epochs": 1})
