"""The robust recipe's normalisation, augmentation and decision rule."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import Affine
from scipy import ndimage
from torch.nn import functional as F

from analysis.calibration import tuned_threshold
from analysis.decision import anchored
from analysis.errors import UndefinedError
from analysis.grid import Grid
from analysis.prepared import PreparedStudy
from analysis.verdict import Decision
from cspca.data.dataset import load_dataset
from cspca.data.normalisation import normalised
from cspca.data.preparation import Preparation, prepare_study
from cspca.networks.precision import mixed_precision
from cspca.workflows.acquisition import RandAcquisitiond
from cspca.workflows.warping import RandWarpd, warped


def row_study(**signal):
    """A row of 20 voxels of 2 mm, of which the first five are gland."""
    grid = Grid((20, 1, 1), (2.0, 1.0, 3.0), (5, -7, 9), (0, -1, 0, 1, 0, 0, 0, 0, 1))
    signal = {name: np.float32(values).reshape(grid.shape) for name, values in signal.items()}
    gland = np.arange(20).reshape(grid.shape) < 5
    return PreparedStudy(grid, grid, signal, np.ones(grid.shape, dtype=bool), gland, None, None)


def test_gland_normalisation_by_hand():
    image = normalised(row_study(t2w=[10, 20, 30, 40, 1e6, *[50] * 15]), "gland")[:, 0, 0]
    assert image[0].tolist() == pytest.approx([-1, -0.5, 0, 0.5, 6, 1, 1, 2 / 3, 1 / 3, *[0] * 11])
    assert not image[1:].any()


@pytest.mark.parametrize("rule", ["field", "gland"])
def test_a_hot_voxel_leaves_a_real_lesions_contrast_alone(real_data, rule):
    study = prepare_study(load_dataset(real_data / "real_studies")[0], Preparation())
    hot = study.signal["hbv"].copy()
    slice_, row, column = np.argwhere(study.gland).mean(axis=0).astype(int)
    hot[slice_, row : row + 4, column : column + 4] = 32767  # One voxel of 2 mm.
    images = (
        normalised(replace(study, signal=study.signal | {"hbv": each}), rule)[1]
        for each in (study.signal["hbv"], hot)
    )
    clean, spoilt = (each[study.lesion > 0].mean() - np.median(each[study.gland]) for each in images)
    assert clean > 1
    assert spoilt == pytest.approx(clean, rel=0.03)


def test_a_region_counts_only_at_the_levels_at_which_it_reaches_the_gland():
    values = torch.full((20,), -9.0)
    values[6:10], values[14:16] = torch.tensor([2.0, 3, 4, 2]), 8  # From 4 mm away, and from 20 mm.
    anywhere, near = (Decision(within_mm=mm)(values.view(1, 1, 20).numpy(), row_study()) for mm in (None, 5))
    assert anywhere.log_odds.ravel().tolist() == values.tolist()
    assert near.log_odds.ravel().tolist() == [*[-9] * 6, 2, 2, 2, 2, *[-9] * 10]
    values[15] = np.inf
    with pytest.raises(UndefinedError, match="infinity"):
        Decision(within_mm=5)(values.view(1, 1, 20).numpy(), row_study())


@given(st.integers(0, 2**32 - 1))
def test_anchoring_keeps_exactly_the_regions_that_touch_at_every_threshold(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(3, 6, 7)).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = -np.inf
    near = rng.random(values.shape) < 0.1
    for threshold in (-1, 0, 0.5, 1):
        regions, _ = ndimage.label(values > threshold)
        expected = np.isin(regions, regions[near]) & (regions > 0)
        assert np.array_equal(anchored(values, near) > threshold, expected)


def test_a_tuned_threshold_gives_its_sensitivity_and_barely_follows_one_patient():
    rng, labels = np.random.default_rng(0), np.arange(4000) % 2
    scores = rng.normal(labels, 1)
    assert tuned_threshold(scores, labels, 0.9) == pytest.approx(1 - 1.2816, abs=0.08)
    assert tuned_threshold(scores + 20 * labels, labels, 0.9) == pytest.approx(10.5, abs=0.1)
    assert tuned_threshold(scores[:8], labels[:8], 0.9) is None
    few = scores[:80].copy()
    few[np.where(labels[:80], few, np.inf).argmin()] -= 3
    assert tuned_threshold(few, labels[:80], 0.9) == pytest.approx(
        tuned_threshold(scores[:80], labels[:80], 0.9), abs=0.2
    )


def test_another_b_value_changes_the_hbv_as_diffusion_does():
    adc = np.linspace(600, 2400, 20)
    study = row_study(t2w=[100] * 20, hbv=[50] * 20, adc=adc)
    augment = RandAcquisitiond(1).set_random_state(3)
    augment.shading = augment.coarser = lambda image: image
    changed = augment({"study": study})["study"].signal
    slopes = np.diff(np.log(changed["hbv"].ravel()[4:16])) / np.diff(changed["adc"].ravel()[4:16])
    assert slopes == pytest.approx(slopes[0], rel=0.01)
    assert 0 < abs(slopes[0]) <= 500e-6
    assert (changed["t2w"] == 100).all()
    assert (study.signal["hbv"] == 50).all()


@pytest.mark.parametrize("convolve", [F.conv3d, F.conv_transpose3d])
def test_bfloat16_gives_a_true_weight_gradient_on_two_slices(convolve):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 32, 2, 5, 5, generator=generator).to(memory_format=torch.channels_last_3d)
    weight = torch.randn(32, 32, 3, 3, 3, generator=generator, requires_grad=True)
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.full((2**20,), torch.nan)  # What the kernel would find in memory that it did not write.
        with mixed_precision(inputs.device, dtype):
            output = convolve(inputs, weight, padding=1)
        gradients += torch.autograd.grad(output.float().square().sum(), weight)
    assert (gradients[1] - gradients[0]).abs().max() < 0.05 * gradients[0].std()


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("seed", range(4))
def test_warping_equals_monais_affine(seed, padding):
    rng = np.random.default_rng(seed)
    image = torch.from_numpy(rng.normal(size=(3, 7, 20, 13)).astype(np.float32))
    label = torch.from_numpy(rng.integers(-1, 2, (1, 7, 20, 13), dtype=np.int8))
    shift, angle, scale = (
        rng.uniform(-2, 2, 3).tolist(),
        rng.uniform(-1, 1),
        rng.uniform(0.7, 1.3, 3).tolist(),
    )
    affine = Affine([angle, 0, 0], None, shift, scale, padding_mode=padding, image_only=True)
    for values, mode in ((image, "bilinear"), (label, "nearest")):
        ours = warped(values, shift, angle, scale, nearest=mode == "nearest", padding=padding)
        assert ours.dtype == values.dtype
        np.testing.assert_allclose(ours, affine(values, mode=mode), atol=1e-4)


def test_a_label_is_warped_with_its_image():
    label = torch.zeros(1, 8, 32, 32, dtype=torch.int8)
    label[0, 3:6, 6:12, 18:26] = 1
    warp = RandWarpd(1, 0.35, [0.1, 0.2, 0.2], [1, 2, 2]).set_random_state(0)
    for _ in range(5):
        item = warp({"image": label.float(), "label": label})
        assert not torch.equal(item["label"], label)
        assert item["image"][item["label"] > 0].mean() > 0.7
