import SimpleITK as sitk

from analysis.__main__ import main as analysis
from analysis.run import Run
from cspca.simulator.cohort import write_phantoms


def test_the_shifted_site_is_noticed_and_the_report_names_what_moved(tmp_path, site):
    shifted = write_phantoms(tmp_path / "shifted", 12, seed=2)
    for path in shifted.parent.glob("*/adc.nii.gz"):
        sitk.WriteImage(sitk.Cast(sitk.ReadImage(path), sitk.sitkFloat32) * 1.6, path)
    run = Run.load(site.run("p2a_refine", "inference", dataset_dir=shifted))
    assert "adc" in run.header.shift["moved"]
    assert 1.4 < run.header.shift["signal"]["adc_level"]["ratio"] < 1.8
    assert analysis(["report", str(run.folder), "--out", str(tmp_path / "report")]) == 0
    assert "ADC has moved" in (tmp_path / "report/index.html").read_text(encoding="utf-8")


def test_an_unshifted_site_stays_quiet(site, unseen):
    shift = Run.load(site.run("backbone_a2", "inference", dataset_dir=unseen)).header.shift
    assert shift["moved"] == []
    assert shift["summary"].startswith("No shift from the training data was found in 4 studies")
