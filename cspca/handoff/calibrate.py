"""Setting a bundle's threshold from a site's labelled run, once that run is shown to be a fair sample."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import special

from analysis.calibration import exact_share, patient_scores, probability_flagging, sensitivity_threshold
from analysis.errors import InputError, UndefinedError
from analysis.run import Run
from analysis.run_folder import EARLIER
from cspca.data.cohort import PreparedCase, repeated_scans
from cspca.data.manifest import Case
from cspca.runner.bundles import bundle_name
from cspca.weights import Ensemble, TrainedModel, Weights, open_model
from cspca.weights.record import identities


def weights_of(run: Run, bundle: Path) -> TrainedModel:
    """What a threshold from `run` belongs to: the bundle's weights, or the ensemble that made the run."""
    if not run.header.members:
        return open_model(bundle)
    folder = run.folder.resolve()
    written_in = folder.parents[1] if folder.parent.name == EARLIER else folder
    files = [(written_in / member["file"]).resolve() for member in run.header.members]
    if absent := [file for file in files if not file.is_file()]:
        raise InputError(f"{run.folder}: was made with {absent[0]}, which is gone; run the ensemble again")
    ensemble = Ensemble(bundle, [Weights(bundle, file) for file in files], run.header.flip)
    if (name := ensemble.provenance.bundle) != bundle_name(bundle):
        raise InputError(f"{run.folder}: was made by {name}, but {bundle} is {bundle_name(bundle)}")
    return ensemble


def calibrate(run: Run, weights: TrainedModel, sensitivity: float, confidence: float) -> dict[str, Any]:
    """Store the threshold with the weights, and return what is stored beside it as `calibration`."""
    _check_origin(run, weights)
    cases = _labelled_cases(run)
    studies = _checked_studies(run, cases, weights)
    positives, negatives = patient_scores(cases)
    try:
        score = sensitivity_threshold(positives, sensitivity, confidence)
    except UndefinedError as error:
        raise InputError(f"{run.folder}: {error}") from error
    failed = run.cases[run.cases["status"] != "ok"]
    failed_cancers = int((failed["label"] == 1).sum())
    if not (threshold := probability_flagging(score)):
        raise InputError(
            f"{run.folder}: no threshold reaches a sensitivity of {sensitivity}, as too many cancers have no "
            f"score. {failed_cancers} failed and count as missed; mend them (cases.csv gives the reasons)"
        )
    cut = special.logit(threshold)
    provenance = weights.provenance
    calibration = {
        "weights": provenance.sha256,
        "threshold": threshold,
        "sensitivity": sensitivity,
        "confidence": confidence,
        "cancers": len(positives),
        "cancers_flagged": int((positives > cut).sum()),
        "negatives": len(negatives),
        "specificity": exact_share(negatives <= cut, confidence),
        "failed_cancers": failed_cancers,
        "left_out": len(run.cases) - len(cases),
        "phantom": run.phantom,
    }
    weights.save_calibration(calibration, sorted(identities(studies)))
    return calibration


def _check_origin(run: Run, weights: TrainedModel) -> None:
    provenance = weights.provenance
    if run.header.weights.get("model") != provenance.sha256:
        raise InputError(f"{run.folder}: was made by other weights than {weights}; run these on the cohort")
    if (scenario := run.header.scenario) != "ideal":
        raise InputError(f"{run.folder}: its scans were spoilt on purpose ({scenario}); use --scenario ideal")
    if run.phantom and not provenance.demo:
        raise InputError(
            f"{run.folder}: holds phantoms, which cannot calibrate weights trained on real scans"
        )


def _labelled_cases(run: Run) -> pd.DataFrame:
    """A cancer that failed counts as missed, since the hardest cancers may be the ones that fail."""
    cases, failed = run.cases, run.cases["status"] != "ok"
    if len(unknown := cases.index[failed & cases["label"].isna()]):
        raise InputError(
            f"{run.folder}: {unknown[0]} failed and has no label, so it may be a missed cancer. "
            "Mend it, or state its label in the manifest"
        )
    if len(incomplete := cases.index[~failed & cases["label"].notna() & (cases["missing_sequences"] != "")]):
        raise InputError(
            f"{run.folder}: {incomplete[0]} was scored without HBV or ADC ({len(incomplete)} in all), and a "
            "threshold is for whole studies. Mend them, or take them out of the dataset"
        )
    if len(unscored := cases.index[~failed & cases["score"].isna()]):
        raise InputError(f"{run.folder / 'cases.csv'}: {unscored[0]} has no score")
    return pd.concat(
        [
            cases[~failed & cases["label"].notna()],
            cases[failed & (cases["label"] == 1)].assign(score=-math.inf),
        ]
    )


def _checked_studies(run: Run, cases: pd.DataFrame, weights: TrainedModel) -> list[PreparedCase]:
    studies = [
        # A prepared study's name ends with the digest of its scan.
        PreparedCase(Case(case_id, patient_id=patient), None, scan_digest=Path(name).stem.partition("-")[2])
        for case_id, patient, name in zip(cases.index, cases["patient_id"], cases["prepared"], strict=True)
    ]
    if seen := list(weights.seen(studies)):
        raise InputError(
            f"{run.folder}: {weights} was trained or tuned on the patient or scan of {seen[0]} "
            f"({len(seen)} in all), so the threshold would be too high. Calibrate on other patients"
        )
    for first, study in repeated_scans(studies):
        if first.case.patient_id != study.case.patient_id:
            raise InputError(
                f"{run.folder}: {first.case.case_id} and {study.case.case_id} are one scan under two patient "
                "ids, which would count the patient twice"
            )
    return studies
