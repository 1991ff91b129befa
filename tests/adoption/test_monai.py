"""MONAI's bundles and configs, against MONAI's own transforms and inferer."""

import io
import json
from dataclasses import asdict, replace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from scipy.spatial.transform import Rotation

import cspca
from analysis.errors import InputError
from analysis.grid import Grid
from cspca.cli import main
from cspca.data.dataset import load_dataset
from cspca.data.images import read_volume
from cspca.data.sources import Source
from cspca.data.volume import Volume
from cspca.handoff.archive import PROVENANCE, models_member, write_archive
from cspca.networks.base import weights_digest
from cspca.networks.design import DESIGN
from cspca.networks.frame import Frame
from cspca.networks.windows import Windows
from cspca.weights import Weights
from tests.adoption.sources import (
    adopt,
    assert_matches,
    step,
    write_anatomy_bundle,
    write_bundle,
    write_channels,
)

ARGUMENTS = {
    "spatial_dims": 3,
    "in_channels": 3,
    "out_channels": "@classes",
    "kernel_size": [3, 3, 3],
    "strides": [1, 2, 2],
    "upsample_kernel_size": [2, 2],
    "filters": [4, 6, 8],
}
NETWORK = {"_target_": "monai.networks.nets.DynUNet", **ARGUMENTS}
AS_BACKBONE = ["--role", "backbone", "--channels", "t2w", "adc", "hbv"]


@torch.no_grad()
def monais_logits(parser, files, grid):
    """On `grid`, with the classes first."""
    part = parser.get_parsed_content
    image = part("preprocessing")({"image": files})["image"]
    logits = part("inferer")(image[None].as_tensor(), part("network_def").eval())[0]
    affine = np.diag([-1, -1, 1, 1]) @ image.affine.numpy()
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    own = Grid(
        tuple(logits.shape[1:]), tuple(spacing), tuple(affine[:3, 3]), tuple((affine[:3, :3] / spacing).flat)
    )
    return torch.tensor(np.array([grid.resample(own.image(output.numpy().T)) for output in logits]))


def test_a_bundle_is_run_by_its_own_config(fresh, real_data, tmp_path):
    steps = [
        step("ScaleIntensityRangePercentilesd", lower=1, upper=99, b_min=0, b_max=2, clip=True),
        step("Orientationd", axcodes="RAS"),
        step("Spacingd", pixdim=[2.1, 2.3, 3.4]),
        step("NormalizeIntensityd", nonzero=True, channel_wise=True),
    ]
    inferer = {"roi_size": [32, 24, 20], "overlap": 0.4, "mode": "gaussian"}
    parser = write_bundle(tmp_path / "mine", NETWORK, steps, inferer)
    study, files = real_data / "real_studies/ProstateX-0000", [tmp_path / f"{n}.nii" for n in range(3)]
    t2w = write_channels(study, files)
    assert adopt(fresh, tmp_path / "mine", *AS_BACKBONE) == 0
    expected = monais_logits(parser, files, Grid.of(t2w)).softmax(0)[1].numpy()
    assert_matches(fresh, expected, files, study / "gland.nii.gz", within=0.005, precision="float32")


@pytest.fixture
def own(tmp_path):
    """A config as for `OwnNetwork`, which says nothing of the input."""
    definition = {"_target_": "cspca.networks.OwnNetwork", "network": NETWORK, "weights": "mine.pt"}
    config = {"classes": 1, "backbone_def": definition | {"channels": ["t2w", "adc", "hbv"]}}
    (tmp_path / "own.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    network = ConfigParser(config).get_parsed_content("backbone_def::network")
    torch.save({"model": network.state_dict()}, tmp_path / "mine.pt")
    return tmp_path / "own.json"


INPUT = [
    "--normalisation",
    "z_score",
    "range:0:3000",
    "z_score",
    "--spacing_mm",
    4,
    3,
    3,
    "--window",
    12,
    32,
    32,
]


def test_an_unstated_input_is_asked_for(fresh, own, capsys):
    assert adopt(fresh, own) != 0
    asked = capsys.readouterr().err
    assert all(option in asked for option in ("--normalisation", "--spacing_mm", "--window"))


def test_an_unstated_orientation_is_asked_for(fresh, tmp_path, capsys):
    write_bundle(tmp_path / "mine", NETWORK, [], {})
    assert adopt(fresh, tmp_path / "mine", *INPUT, *AS_BACKBONE) != 0
    assert "--orientation" in capsys.readouterr().err


def test_a_spacing_that_is_set_before_the_axes_are_exchanged_follows_them(fresh, tmp_path):
    steps = [
        step("Spacingd", pixdim=[2, 2.5, 4]),
        step("Orientationd", axcodes="SAR"),
        step("NormalizeIntensityd"),
    ]
    write_bundle(tmp_path / "mine", NETWORK, steps, {"roi_size": 16})
    assert adopt(fresh, tmp_path / "mine", *AS_BACKBONE) == 0
    assert Weights(fresh.folder / "bundles/backbone_a2").preparation.intake.spacing_mm == (4, 2.5, 2)


@pytest.mark.parametrize("prefix", ["module._orig_mod.", "_orig_mod.module.", "model."])
def test_wrapped_weights_with_deep_supervision_are_the_same_weights(fresh, own, tmp_path, prefix):
    assert adopt(fresh, own, *INPUT) == 0
    plain = Weights(fresh.folder / "bundles/backbone_a2").provenance.sha256
    supervised = ConfigParser({"classes": 1, "net": NETWORK | {"deep_supervision": True}}).get_parsed_content(
        "net"
    )
    state = supervised.state_dict() | torch.load(tmp_path / "mine.pt")["model"]
    torch.save(
        {"state_dict": {prefix + name: tensor for name, tensor in state.items()}}, tmp_path / "mine.pt"
    )
    assert adopt(fresh, own, *INPUT) == 0
    assert Weights(fresh.folder / "bundles/backbone_a2").provenance.sha256 == plain


def test_splits_need_weights_for_every_fold_and_a_licence_its_file(fresh, own, tmp_path, capsys):
    (splits := tmp_path / "splits.json").write_text(json.dumps([{"train": ["a"], "val": ["b"]}] * 5))
    assert adopt(fresh, own, *INPUT, "--splits", splits) != 0
    assert "has 5 folds, and there are weights for 1" in capsys.readouterr().err
    assert adopt(fresh, own, *INPUT, "--licence", tmp_path / "terms") != 0
    assert "no such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"arguments": ARGUMENTS | {"out_channels": 1, "filters": [4, 9000, 9000]}},
            "far larger than its weights",
        ),
        ({"arguments": {"depth": 3}}, "do not make a DynUNet"),
        ({"numbers": 10**10}, "more weights than there are"),
        ({"folds": [None] * 10**4}, "number of folds"),
        ({"mirrors": [0] * 64}, "mirrored axes"),
        ({"layers": [["", 10**9, [1, 1, 1]]] * 3}, "its layers"),
        ({"network": "TorchVisionFCModel"}, "none of those that can be adopted"),
        ({"intake": None}, "cannot be read"),
    ],
)
def test_a_received_design_must_fit_its_weights(fresh, own, tmp_path, capsys, change, message):
    assert adopt(fresh, own, *INPUT) == 0
    weights = Weights(bundle := fresh.folder / "bundles/backbone_a2")
    design = asdict(weights.architecture.design)
    state = weights.state | {
        DESIGN: torch.tensor(list(json.dumps(design | change).encode()), dtype=torch.uint8)
    }
    sha256 = weights_digest(state)
    provenance = replace(weights.provenance, sha256=sha256, backbone_sha256=sha256)
    torch.save(state, stream := io.BytesIO())
    members = {
        PROVENANCE: json.dumps(asdict(provenance)).encode(),
        models_member("backbone_a2"): stream.getvalue(),
    }
    write_archive(tmp_path / "sent.zip", members)
    assert main(["attach", str(tmp_path / "sent.zip"), "--bundle", str(bundle)]) != 0
    assert message in capsys.readouterr().err


def test_folds_with_the_same_features_in_another_order_read_alike(fresh, own, phantoms, tmp_path):
    state = torch.load(tmp_path / "mine.pt")["model"]
    for name, tensor in state.items():  # The same function, with the finest features reversed.
        if "upsamples.1.conv_block" in name or "skip_layers.upsample.conv_block" in name:
            state[name] = tensor.flip(0) if "conv2" in name or "norm2" in name else tensor
    state["output_block.conv.conv.weight"] = state["output_block.conv.conv.weight"].flip(1)
    torch.save(state, tmp_path / "other.pt")
    assert adopt(fresh, own, *INPUT, "--weights", tmp_path / "mine.pt", tmp_path / "other.pt") == 0
    model = cspca.load(fresh.folder / "bundles/backbone_a2")
    study = model.predict_case(load_dataset(phantoms)[1]).verdict.study
    frames = (Frame.of(study.model_input, study.grid, [left_out]) for left_out in (1, 0))
    first, second = (model.network.features(frame.packed()[None]) for frame in frames)
    assert torch.allclose(first.logits, second.logits, atol=1e-4)
    assert (first.dec1 - second.dec1).std() < 0.02 * first.dec1.std()


def test_features_lie_where_the_logits_do_and_mirror_with_them(fresh, own, phantoms):
    assert adopt(fresh, own, *INPUT, "--orientation", "PRI", "--window", 12, 16, 16) == 0
    model = cspca.load(fresh.folder / "bundles/backbone_a2")
    study = model.predict_case(load_dataset(phantoms)[1]).verdict.study
    frame = Frame.of(study.model_input, study.grid)
    features = model.network.features(frame.packed()[None])
    size = tuple(features.dec1.shape[:1:-1])
    grid = replace(
        study.grid, size=size, spacing=tuple(np.multiply(study.grid.size, study.grid.spacing) / size)
    )
    grid = replace(
        grid, origin=tuple(study.grid.to_lps(np.divide(grid.voxel_mm, study.grid.voxel_mm) / 2 - 0.5))
    )
    logits = model.network(Frame.of(study.model_input, grid).packed()[None])[0, 1]
    from_features = model.network.folds[0].output_block(features.dec1)[0, 0]
    assert np.corrcoef(logits.flatten(), from_features.flatten())[0, 1] > 0.95
    design, mirrored = model.network.design, frame.mirrored()
    seen, reflected = (Windows(design, view).answer(view.voxels) for view in (frame, mirrored))
    assert torch.allclose(seen.flip(-1), reflected, atol=1e-4)


@pytest.mark.parametrize(
    ("network", "steps", "message"),
    [
        (NETWORK | {"_target_": "scripts.DynUNet"}, [], "its network is scripts.DynUNet"),
        (NETWORK | {"filters": "$[4, 6, 8]"}, [], "filters is an expression"),
        (NETWORK, [step("HistogramNormalized")], "step HistogramNormalize"),
        (NETWORK, [step("NormalizeIntensityd", nonzero="$False")], "nonzero is an expression"),
        (NETWORK, [step("NormalizeIntensityd", nonzero="%train.json#nonzero")], "nonzero is an expression"),
        (NETWORK, [step("Spacingd", pixdim=1, diagonal=True)], "diagonal is True"),
    ],
)
def test_what_cannot_be_followed_is_refused(fresh, tmp_path, capsys, network, steps, message):
    config = {"classes": 2, "network_def": network, "preprocessing": {"transforms": steps}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert adopt(fresh, tmp_path / "config.json", *AS_BACKBONE) != 0
    assert message in capsys.readouterr().err


def test_the_zoos_anatomy_bundle_becomes_the_gland_finder(fresh, own, real_data, tmp_path):
    zoo = tmp_path / "zoo"
    parser = write_anatomy_bundle(zoo)
    assert adopt(fresh, zoo) != 0
    assert adopt(fresh, own, *INPUT) == adopt(fresh, zoo) == adopt(fresh, own, *INPUT) == 0
    t2w = nib.load(real_data / "real_studies/ProstateX-0000/t2w.nii.gz").slicer[:, :, 7:11]
    nib.save(t2w, tmp_path / "whole.nii")
    nib.save(t2w.slicer[76:-76, 76:-76], tmp_path / "cropped.nii")
    finder = Weights(fresh.folder / "bundles/backbone_a2").gaps.gland_finder
    view, log_odds = finder.look(read_volume(Source(tmp_path / "whole.nii")))
    expected = 1 - monais_logits(parser, tmp_path / "cropped.nii", view.grid).softmax(0)[0].numpy()
    middle = np.s_[1:-1, 42:-42, 42:-42]
    found = torch.tensor(log_odds[middle]).sigmoid().numpy()
    assert np.abs(found - expected[middle]).max() < 0.002 < np.ptp(found) / 20


def test_a_head_takes_a_finder_whose_answers_are_checked(fresh, own, phantoms, tmp_path):
    assert adopt(fresh, own, *INPUT) == 0
    fresh.run("p2b_evidence", "train", dataset_dir=phantoms, recipe="demo", epochs=1)
    options = ["--role", "gland_finder", "--labels", 0, *INPUT]
    assert adopt(fresh, own, *options, bundle="p2b_evidence") == 0
    model, case = cspca.load(fresh.folder / "bundles/p2b_evidence"), load_dataset(phantoms)[1]
    assert np.isfinite(model.predict_case(case).score)
    assert not model.weights.knows_its_patients
    with pytest.raises(InputError, match="no plausible gland"):  # Ours would find this one.
        model.predict_case(replace(case, gland=None))


def test_a_finder_puts_the_gland_where_its_network_does(fresh, own, tmp_path):
    """The network is a threshold, and the scan an oblique, off-centre, bright ellipsoid of 39.3 mL."""
    network = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 1, "norm": None}
    network |= {"channels": [2, 2], "strides": [1], "kernel_size": 1, "up_kernel_size": 1}
    steps = [step("Orientationd", axcodes="RAS"), step("Spacingd", pixdim=2), step("ScaleIntensityd")]
    write_bundle(tmp_path / "finder", network, steps, {"roi_size": 24})
    state = torch.load(file := tmp_path / "finder/models/model.pt")
    state = {name: torch.full_like(tensor, name.endswith("weight")) for name, tensor in state.items()}
    torch.save(state | {"model.2.conv.bias": torch.tensor([-3.0])}, file)
    assert adopt(fresh, own, *INPUT) == 0
    assert adopt(fresh, tmp_path / "finder", "--role", "gland_finder", "--channels", "t2w") == 0
    axes = Rotation.from_euler("xz", (15, 8), degrees=True).as_matrix() * (1, -1, 1)
    grid = Grid((120, 110, 26), (1.0, 1.0, 3.0), (-50.0, 60.0, -20.0), tuple(axes.flat))
    centre = grid.to_lps((11, 48, 70))
    offsets = grid.to_lps(np.moveaxis(np.indices(grid.shape), 0, -1)) - centre
    t2w = Volume(100.0 * (np.linalg.norm(offsets / (25, 18.75, 20), axis=-1) < 1), grid, "the scan")
    gland = Weights(fresh.folder / "bundles/backbone_a2").gaps.gland_finder(t2w)
    assert np.count_nonzero(gland.array) * gland.grid.voxel_mm3 == pytest.approx(39_270, rel=0.04)
    assert gland.grid.to_lps(np.argwhere(gland.array).mean(axis=0)) == pytest.approx(centre, abs=0.5)
