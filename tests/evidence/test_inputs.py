import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from analysis.masks import Region
from cspca.evidence.geometry import Geometry
from cspca.evidence.pooling import FeatureMaps, KeepFeatures
from cspca.networks import BACKBONES, Features, build_backbone
from cspca.networks.evidence import EvidenceNetwork
from cspca.workflows.inferer import FieldInferer
from tests.analysis.builders import LESION, make_study, painted


def test_geometry_of_a_box_worked_by_hand():
    # A 6 x 6 x 12 mm box. The gland's centre is at (4.5, 23.5, 23.5), and its nearest face at column 3.5.
    found = Geometry(make_study())(Region.of(painted(np.s_[4:6, 20:32, 10:16])))
    sphericity = math.pi ** (1 / 3) * (6 * 432) ** (2 / 3) / (2 * 36 + 4 * 72)
    to_face = math.hypot(9, 1.5, 0.5)  # To the middle of the nearest voxel's face.
    assert found == pytest.approx([math.log(432), 6, 12, 6, 0, 2, -11, sphericity, 2, to_face, 1])


def test_a_single_voxel_outside_the_gland_has_finite_geometry():
    found = Geometry(make_study())(Region.of(painted(np.s_[4, 20, 1])))
    assert found[-3:] == pytest.approx([3, -2.5, 0])


def test_geometry_ignores_the_lesion_mask():
    study, region = make_study([LESION]), Region.of(painted(LESION))
    assert np.array_equal(Geometry(study)(region), Geometry(replace(study, lesion=None))(region))


@given(cells=st.tuples(*[st.integers(1, 5)] * 3), seed=st.integers(0, 99))
def test_pooling_equals_stretching_each_field_and_averaging(cells, seed):
    rng, shape, field = np.random.default_rng(seed), (4, 9, 6), (4, 6, 6)
    boxes = [np.s_[0:4, 0:6, 0:6], np.s_[0:4, 3:9, 0:6]]
    maps = [rng.normal(size=(2, *cells)) for _ in boxes]
    mask = painted(np.s_[1, 4, 2], shape=shape) | (rng.random(shape) < 0.05)
    stretched = np.full((2, 2, *shape), np.nan)
    for whole, box, each in zip(stretched, boxes, maps, strict=True):
        fine = np.kron(each, np.ones((1, *field)))
        blocks = fine.reshape(2, field[0], cells[0], field[1], cells[1], field[2], cells[2])
        whole[:, *box] = blocks.mean(axis=(2, 4, 6))
    expected = np.nanmean(stretched, axis=0)[:, mask].mean(axis=1)
    assert FeatureMaps(shape, boxes, maps).pool(Region.of(mask)) == pytest.approx(expected)


def test_each_field_runs_once_and_its_features_land_where_it_lies():
    class Echo:
        calls = 0

        def features(self, image):
            self.calls += 1
            return Features(image[:, :2].clone(), image, image, image)

    network = type("Network", (), {"backbone": Echo()})
    image = torch.randn(1, 3, 5, 11, 19, generator=torch.Generator().manual_seed(0))
    keeper = KeepFeatures(FieldInferer((4, 8, 8), "float32"))
    assert torch.allclose(keeper(image, network), image[:, :2], atol=1e-5)
    assert network.backbone.calls == 2 * 2 * 3
    mask = painted(np.s_[3:5, 2:10, 5:17], shape=image.shape[2:])
    assert keeper.features.pool(Region.of(mask)) == pytest.approx(image[0][:, mask].mean(1).numpy(), abs=1e-6)


@pytest.mark.parametrize("name", BACKBONES)
def test_ten_voxels_get_finite_non_zero_features(name):
    torch.manual_seed(0)
    network, field = EvidenceNetwork(build_backbone(name)), (8, 32, 32)
    keeper = KeepFeatures(FieldInferer(field, "float32"))
    keeper(torch.randn(1, 3, *field), network)
    pooled = keeper.features.pool(Region.of(painted(np.s_[3, 9:11, 17:22], shape=field)))
    assert pooled.shape == (network.backbone.feature_channels[1],)
    assert np.isfinite(pooled).all()
    assert np.count_nonzero(pooled) > len(pooled) / 4
