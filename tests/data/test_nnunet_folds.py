import json

import pytest

from cspca.data.dataset import load_dataset


@pytest.mark.parametrize("preprocessed", ["nnUNet_preprocessed", "elsewhere"])
def test_version_2_keeps_its_folds_with_the_preprocessed_dataset(tmp_path, monkeypatch, preprocessed):
    raw, other = (tmp_path / root / "Dataset501_PCa" for root in ("nnUNet_raw", preprocessed))
    (raw / "imagesTr").mkdir(parents=True)
    for name in (f"{case_id}_000{channel}.nii.gz" for case_id in "ab" for channel in range(3)):
        (raw / "imagesTr" / name).touch()
    (raw / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2W", "1": "ADC", "2": "HBV"}}))
    other.mkdir(parents=True)
    (other / "splits_final.json").write_text(json.dumps([{"val": ["b"]}, {"val": ["a"]}]))
    monkeypatch.setenv("nnUNet_preprocessed", str(other.parent) if preprocessed == "elsewhere" else "")
    assert {case.case_id: case.fold for case in load_dataset(raw)} == {"a": 1, "b": 0}
