from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.errors import InputError
from analysis.files import write_table
from cspca.data.dataset import load_dataset
from cspca.data.limits import MAX_TABLE_BYTES
from cspca.data.manifest import Case, manifest_table
from cspca.data.sources import Source

CLEAN = """\
case_id,patient_id,t2w,hbv,adc,gland,lesion,label,grade,fold,site,scanner_model
007,01,données 1/t2.nii.gz,données 1/b.mha,a.zip#series=7,g.nrrd,l.nii,1,3,0,Liège,Skyra
08,02,b/t2.nii,b/b.nii,b/a.nii,b/g.nii,,0,,4,ZGT,
"""
HEADER = "case_id,t2w,hbv,adc"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "manifest.csv").write_bytes(text.encode(encoding))
        return load_dataset(tmp_path)

    return load


def test_every_column_is_read(load, tmp_path):
    first, second = load(CLEAN)
    assert first == Case(
        case_id="007",
        patient_id="01",
        t2w=Source(tmp_path / "données 1/t2.nii.gz"),
        hbv=Source(tmp_path / "données 1/b.mha"),
        adc=Source(tmp_path / "a.zip", series="7"),
        gland=Source(tmp_path / "g.nrrd"),
        lesion=Source(tmp_path / "l.nii"),
        label=1,
        grade=3,
        fold=0,
        strata={"site": "Liège", "scanner_model": "Skyra"},
    )
    assert (second.case_id, second.lesion, second.label, second.grade, second.fold) == (
        "08",
        None,
        0,
        None,
        4,
    )


def test_only_four_columns_are_needed_and_the_rest_is_unknown(load):
    (case,) = load(f"{HEADER}\nNA,t,h,a")
    assert (case.case_id, case.patient_id, case.label, case.fold, case.strata) == ("NA", "NA", None, None, {})


def with_header(change):
    header, _, rows = CLEAN.partition("\n")
    return f"{change(header)}\n{rows}"


VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "header case and spacing": with_header(
        lambda header: header.title().replace("_", " ").replace(",", " , ")
    ),
    "header run together": CLEAN.replace("case_id,patient_id", "CaseID,PatientID"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title row": "Cohort 2024; final, really\n\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "yes and no": CLEAN.replace(",1,3,", ",Yes,3,").replace(",0,,", ",NO,,"),
    "true and false": CLEAN.replace(",1,3,", ",TRUE,3,").replace(",0,,", ",false,,"),
    "numbers from pandas": CLEAN.replace(",1,3,0,", ",1.0,3.0,0.0e+00,"),
    "missing values from R": CLEAN.replace(",,0,,", ",NA,0,NA,"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_manifest_as_people_save_it_gives_the_same_cases(load, variant):
    assert VARIANTS[variant] != CLEAN
    assert load(VARIANTS[variant]) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header row"),
        (HEADER, "holds no studies"),
        ("case_id,t2w,dwi,adc\na,t,h,a", "no column hbv"),
        (f"{HEADER},ADC\na,t,h,a,b", "two columns are named adc"),
        (f"{HEADER}\na,t,1,h,a", "line 2: has more cells than the header"),
        (f'{HEADER}\na,t,h,"a\nb,t,h,a', "not a well-formed CSV"),
        (f"{HEADER}\n,t,h,a", "line 2: case_id is empty"),
        (f"{HEADER},label\na,t,h,a,2", "line 2: label is '2'"),
        (f"{HEADER},grade\na,t,h,a,7", "line 2: grade is '7'"),
        (f"{HEADER},fold\na,t,h,a,1.5", "line 2: fold is '1.5'"),
        (f"{HEADER},Patient\na,t,h,a,p", "a column patient but no patient_id"),
        (f"{HEADER}\na,t,h,a\na,t,h,a", "case id 'a' is repeated"),
        (f"{HEADER}\na,t,h,a\nA,t,h,a", "case id 'a' and 'A' is repeated"),
        (f"{HEADER},patient_id,fold\na,t,h,a,p,0\nb,t,h,a,p,1", "patient p .*: a in fold 0, b in fold 1"),
    ],
)
def test_a_faulty_manifest_is_refused(load, text, cause):
    with pytest.raises(InputError, match=f"manifest.csv.*{cause}"):
        load(text)


@pytest.mark.parametrize("case_id", ["..", "../a", "/a", "a\\b", "C:a", ".a", "cases.csv", "NUL", "é" * 150])
def test_an_id_that_cannot_name_a_folder_is_refused(load, case_id):
    with pytest.raises(InputError, match="cannot name a folder"):
        load(f"{HEADER}\n{case_id},t,h,a")


def test_the_faults_of_all_rows_are_given_together(load):
    with pytest.raises(InputError, match=r"line 2: label.*\n.*line 3: label.*\n.*'\.\.' cannot"):
        load(f"{HEADER},label\na,t,h,a,maybe\nb,t,h,a,?\n..,t,h,a,1")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(load, encoding):
    with pytest.raises(InputError, match=r"manifest.csv: is not UTF-8"):
        load(CLEAN, encoding)


def test_a_huge_table_is_refused(tmp_path):
    with (tmp_path / "manifest.csv").open("wb") as stream:
        stream.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        load_dataset(tmp_path)


def test_a_folder_without_studies_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no studies"):
        load_dataset(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        load_dataset(tmp_path / "typo")


words = st.text("=+-@'\",;é0a ", min_size=2, max_size=6).filter(lambda word: word == word.strip())


@given(patient=words, site=words, name=words, label=st.sampled_from([None, 0, 1]))
def test_a_written_manifest_reads_back_the_same(tmp_path_factory, patient, site, name, label):
    folder = tmp_path_factory.mktemp("manifest")
    first = Case("=1+1", Source(folder / name, "4"), patient_id=patient, label=label, strata={"site": site})
    cases = [first, replace(first, case_id="007", label=1, fold=2, grade=0)]
    write_table(folder / "manifest.csv", manifest_table(cases, folder))
    assert load_dataset(folder) == cases
    assert "\n'=1+1," in (folder / "manifest.csv").read_text(encoding="utf-8")
