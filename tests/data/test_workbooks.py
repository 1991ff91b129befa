"""A manifest saved as an Excel workbook."""

import zipfile

import openpyxl
import pytest

from analysis.errors import InputError
from cspca.data.dataset import load_dataset

HEADER = ["Case ID", "T2W", "HBV", "ADC", "Label", "Grade", "PSA"]


def workbook(*rows):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this cohort"])
    sheet = book.create_sheet("studies")
    for row in (["Prostate MRI"], [], HEADER, *rows):
        sheet.append(row)
    return book, sheet


def test_a_workbook_gives_the_cases_of_the_same_csv(tmp_path):
    book, sheet = workbook([7, "t.nii", "h.nii", "a.nii", True, 3.0, 6.5], [], ["b ", "t.zip#series=4"])
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "manifest.xlsx")
    (tmp_path / "same.csv").write_text(
        ",".join(HEADER) + "\n007,t.nii,h.nii,a.nii,1,3,6.5\nb,t.zip#series=4\n"
    )
    assert load_dataset(tmp_path) == load_dataset(tmp_path / "same.csv")


@pytest.mark.parametrize(
    ("label", "cause"), [("maybe", "line 4: label is 'maybe'"), ("=F4>1", "the formula in E4 has no stored")]
)
def test_a_cell_that_cannot_be_read_is_named(tmp_path, label, cause):
    workbook(["a", "t", "h", "a", label])[0].save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path / "a.xlsx")


def test_a_damaged_or_huge_workbook_is_refused(tmp_path):
    (path := tmp_path / "a.xlsx").write_text("case_id,t2w")
    with pytest.raises(InputError, match=r"a.xlsx: cannot be read as an Excel workbook"):
        load_dataset(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
        archive.getinfo("xl/workbook.xml").file_size = 2**30
    with pytest.raises(InputError, match=r"a.xlsx, unpacked: .* over the limit"):
        load_dataset(path)
