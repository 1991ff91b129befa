"""Turning a DICOM export into cases."""

import pytest

from analysis.errors import InputError
from cspca.data.dataset import load_dataset
from cspca.data.images import read_volume
from cspca.data.preparation import Preparation, prepare_study
from cspca.data.sources import Source
from tests.data.builders import zipped
from tests.data.dicom_builders import ADC, HBV, assert_is, changed, save


def test_a_truncated_zip_among_others_fails_alone(tmp_path, slices):
    save(tmp_path / "loose", slices(ADC))
    (tmp_path / "half copied.zip").write_bytes(b"PK")
    sound, broken = load_dataset(tmp_path)
    assert (sound.adc, broken.case_id) == (Source(tmp_path / "loose", "7"), "half_copied")
    with pytest.raises(InputError, match=r"half copied.zip: cannot be opened"):
        prepare_study(broken, Preparation())


@pytest.mark.parametrize("storage", ["folders", "flat", "zip"])
def test_an_export_of_several_studies_becomes_one_case_each(tmp_path, slices, by_itk, storage):
    visits = [("007", "20200101"), ("007", "20210101"), ("../x y", "20200101")]
    series = [
        changed(
            slices(number),
            PatientID=patient,
            StudyDate=date,
            StudyInstanceUID=f"1.{visit}",
            SeriesInstanceUID=f"1.{visit}.{number}",
            RescaleSlope=visit,
        )
        for visit, (patient, date) in enumerate(visits, start=1)
        for number in (ADC, HBV)
    ]
    export = tmp_path / "export"
    for place, datasets in enumerate([[d for s in series for d in s]] if storage == "flat" else series):
        save(export / str(place), datasets)
    cases = load_dataset(zipped(export, tmp_path / "export.zip") if storage == "zip" else export)
    assert [(case.case_id, case.patient_id) for case in cases] == [
        ("_x_y", "../x y"),
        ("007_20200101", "007"),
        ("007_20210101", "007"),
    ]
    for case, visit in zip(cases, (3, 1, 2), strict=True):
        assert case.t2w is None
        assert_is(read_volume(case.adc, "adc"), by_itk[ADC], visit)


def test_two_masks_of_one_name_are_not_guessed_between(tmp_path, slices):
    save(tmp_path / "dicom", slices(ADC)[:2])
    for reader in ("first", "second"):
        (tmp_path / reader).mkdir()
        (tmp_path / reader / "scratch.nii.gz").touch()
        (tmp_path / reader / "ProstateX-0000_lesion.nii.gz").touch()
    with pytest.raises(InputError, match=r"first.*second|second.*first"):
        load_dataset(tmp_path)
    (tmp_path / "first/ProstateX-0000_lesion.nii.gz").unlink()
    assert load_dataset(tmp_path)[0].lesion.path.parent.name == "second"


def test_a_new_patient_does_not_move_a_mask_to_another_study(tmp_path, slices):
    def export(patient, visit):
        uids = {"StudyInstanceUID": f"1.{visit}", "SeriesInstanceUID": f"2.{visit}"}
        save(tmp_path / str(visit), changed(slices(ADC)[:2], PatientID=patient, StudyDate="", **uids))

    export("b", 1)
    export("b", 2)
    (tmp_path / "b_2_lesion.nii.gz").touch()
    before = load_dataset(tmp_path)
    export("a", 3)
    assert [case.adc.path.name for case in before if case.lesion] == ["2"]
    assert load_dataset(tmp_path)[1:] == before
