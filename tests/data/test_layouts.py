import json

import pytest

from analysis.errors import InputError
from cspca.data.dataset import load_dataset
from cspca.data.preparation import Preparation, prepare_study

PROSTATE158_HEADER = "ID,t2,adc,dwi,t2_anatomy_reader1,t2_tumor_reader1,adc_tumor_reader1"


def names(case):
    return {column: source.path.name for column, source in case.sources.items()}


def nnunet(folder, description, case_ids=("a_1",)):
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir()
    for case_id in case_ids:
        for file in (*(f"imagesTr/{case_id}_000{channel}" for channel in range(3)), f"labelsTr/{case_id}"):
            (folder / f"{file}.nii.gz").touch()
    (folder / "dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("description", "t2w", "hbv", "adc"),
    [
        (
            {"modality": {"0": "T2W", "1": "CT", "2": "HBV"}, "labels": {"0": "background", "1": "lesion"}},
            0,
            2,
            1,
        ),
        ({"channel_names": {"0": "T2W", "1": "HBV", "2": "ADC"}, "labels": {"prostate cancer": 1}}, 0, 1, 2),
        ({"channel_names": {"2": "t2", "0": "DWI_ADC", "1": "DWI b1400"}}, 2, 1, 0),
    ],
)
def test_nnunet_channels_come_from_the_description(tmp_path, description, t2w, hbv, adc):
    (case,) = load_dataset(nnunet(tmp_path, description))
    channels = {"t2w": t2w, "hbv": hbv, "adc": adc}
    assert names(case) == {name: f"a_1_000{n}.nii.gz" for name, n in channels.items()} | {
        "lesion": "a_1.nii.gz"
    }


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ([], 'needs "channel_names" or "modality"'),
        ({"channel_names": {"0": "T2", "1": "MR", "2": "MR"}}, "cannot tell which channel"),
        ({"channel_names": {"0": "T2", "1": "ADC", "2": "HBV"}, "labels": {"PZ": 1}}, "PZ.* is not a lesion"),
    ],
)
def test_an_unclear_nnunet_description_is_refused(tmp_path, description, cause):
    with pytest.raises(InputError, match=f"dataset.json: .*{cause}"):
        load_dataset(nnunet(tmp_path, description))


def test_nnunet_splits_may_not_divide_a_picai_patient(tmp_path):
    ids = ["11054_1001074", "11054_1001075"]
    nnunet(tmp_path, {"modality": {"0": "T2W", "1": "CT", "2": "HBV"}}, ids)
    (tmp_path / "splits.json").write_text(json.dumps([{"val": []}, {"val": ids}]))
    assert [(case.patient_id, case.fold) for case in load_dataset(tmp_path)] == [("11054", 1)] * 2
    (tmp_path / "splits.json").write_text(json.dumps([{"val": ids[:1]}, {"val": ids[1:]}]))
    with pytest.raises(InputError, match="patient 11054 is in more than one fold"):
        load_dataset(tmp_path)


def test_prostate158_tables_are_found_at_any_depth(tmp_path):
    folder = tmp_path / "prostate158_train/prostate158_train"
    folder.mkdir(parents=True)
    for table, number, lesion in (("train", "020", "adc_tumor_reader1"), ("valid", "024", "empty")):
        files = ["t2", "adc", "dwi", "t2_anatomy_reader1", "t2_tumor_reader1", lesion]
        row = ",".join([str(int(number)), *(f"train/{number}/{file}.nii.gz" for file in files)])
        (folder / f"{table}.csv").write_text(f"{PROSTATE158_HEADER}\n{row}\n")
    positive, negative = load_dataset(tmp_path)
    assert (positive.case_id, positive.strata) == ("020", {"split": "train"})
    assert positive.hbv.path == folder / "train/020/dwi.nii.gz"
    assert [names(case)["lesion"] for case in (positive, negative)] == [
        "adc_tumor_reader1.nii.gz",
        "empty.nii.gz",
    ]
    assert load_dataset(folder / "valid.csv") == [negative]


def test_the_real_prostate158_study_fails_only_for_its_missing_adc(real_data):
    (case,) = load_dataset(real_data / "prostate158")
    assert names(case) == {
        "t2w": "t2.nii.gz",
        "hbv": "dwi.nii.gz",
        "gland": "t2_anatomy_reader1.nii.gz",
        "lesion": "adc_tumor_reader1.nii.gz",
    }
    with pytest.raises(InputError, match=r"^no adc is named [^;]*$"):
        prepare_study(case, Preparation())
