import os

import pytest
import torch

from cspca.networks import build_backbone
from cspca.workflows.feature_cache import FeatureCache

ENTRY_GB = 200e-6  # A little over one 8 x 16 x 16 field.


@pytest.fixture
def backbone():
    torch.manual_seed(0)
    network = build_backbone().requires_grad_(False)
    network.calls = []
    network.output.register_forward_hook(lambda *_: network.calls.append(1))
    return network


@pytest.fixture
def fields():
    return torch.randn(4, 3, 8, 16, 16, generator=torch.Generator().manual_seed(1))


def stored(folder):
    return sorted((folder / "features").iterdir())


def test_each_field_is_computed_once_even_by_a_later_run(backbone, fields, tmp_path):
    first = FeatureCache(tmp_path, "a" * 64, 1)(backbone, fields)
    again = FeatureCache(tmp_path, "a" * 64, 1)(backbone, fields.flip(0))
    assert len(backbone.calls) == 4
    for one, other, exact in zip(first, again, backbone.features(fields), strict=True):
        assert torch.equal(one, other.flip(0))
        torch.testing.assert_close(one, exact, rtol=1e-3, atol=1e-3)


def test_budget_bounds_the_disk_and_does_not_change_the_result(backbone, fields, tmp_path):
    cache = FeatureCache(tmp_path, "a" * 64, 2 * ENTRY_GB)
    first, again = cache(backbone, fields), cache(backbone, fields)
    assert sum(path.stat().st_size for path in stored(tmp_path)) <= 2 * ENTRY_GB * 1e9
    assert len(backbone.calls) == 4 + 2
    assert all(map(torch.equal, first, again))


def test_another_backbone_gets_its_own_features_and_the_room(backbone, fields, tmp_path):
    for digest in ("a", "b"):
        FeatureCache(tmp_path, digest * 64, 2 * ENTRY_GB)(backbone, fields[:2])
    assert len(backbone.calls) == 4
    assert [path.name[0] for path in stored(tmp_path)] == ["b", "b"]


def test_damaged_entry_is_computed_again(backbone, fields, tmp_path):
    cache = FeatureCache(tmp_path, "a" * 64, 1)
    expected = cache(backbone, fields[:1]).dec1.clone()
    stored(tmp_path)[0].write_bytes(b"cut short")
    assert torch.equal(cache(backbone, fields[:1]).dec1, expected)


def test_jobs_at_once_share_one_budget_and_leave_each_others_features_alone(backbone, fields, tmp_path):
    first, second = (FeatureCache(tmp_path, digest * 64, 3 * ENTRY_GB) for digest in "ab")
    first(backbone, fields[:2])
    second(backbone, fields)
    assert [path.name[0] for path in stored(tmp_path)] == ["a", "a", "b"]


def test_no_budget_takes_nothing_away(backbone, fields, tmp_path):
    FeatureCache(tmp_path, "a" * 64, 1)(backbone, fields[:1])
    FeatureCache(tmp_path, "b" * 64, 0)(backbone, fields[:1])
    assert [path.name[0] for path in stored(tmp_path)] == ["a"]


def test_the_folder_is_not_listed_for_each_entry_even_when_others_must_give_way(tmp_path, monkeypatch):
    class Identity:
        def features(self, image):
            return [image.clone() for _ in range(4)]

    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    fields = torch.randn(400, 3, 8, 16, 16, generator=torch.Generator().manual_seed(1))
    for digest in "ab":
        FeatureCache(tmp_path, digest * 64, 0.03)(Identity(), fields)
    assert listed.count(str(tmp_path / "features")) < 40
    assert sum(path.stat().st_size for path in stored(tmp_path)) <= 0.03e9
    assert sum(path.name[0] == "b" for path in stored(tmp_path)) == 400
