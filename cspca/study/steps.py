"""What the three kinds of job do. Training and evaluation are the bundles' own configs."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from monai.bundle import ConfigWorkflow

from analysis.errors import InputError
from analysis.files import read_table, write_json, write_text
from analysis.measurements import read_measurements
from cspca.data.cohort import prepare_cohort
from cspca.data.dataset import load_dataset
from cspca.data.gaps import Gaps
from cspca.glands.shipped import ShippedFinder
from cspca.simulator.cohort import write_phantoms
from cspca.study.errors import root_cause
from cspca.study.jobs import Job
from cspca.study.store import RUN, WEIGHTS


class Result(NamedTuple):
    """The files that show a job to be finished, and the studies that it left out."""

    outputs: list[Path]
    failed_studies: list[str]


def run(job: Job, folder: Path, cache: Path, weights: Path | None, feature_cache_gb: float) -> Result:
    """`folder` becomes a bundle, with the job's overrides in a second config."""
    places: dict[str, Any] = {"dataset_dir": job.data.path, "cache_dir": cache}
    if job.kind == "evaluate":
        places |= {"output_dir": folder / RUN, "weights_file": weights}
    else:
        places |= {"output_dir": folder / "training"} | ({"backbone_file": weights} if weights else {})
    overrides = job.settings | {name: str(path) for name, path in places.items()}
    if "feature_cache_gb" in job.stored_config:
        overrides["feature_cache_gb"] = feature_cache_gb if job.shares_features else 0
    for name, text in job.files.items():
        write_text(folder / name, text)
    write_json(folder / "configs" / "job.json", overrides)
    configs = [str(folder / job.config), str(folder / "configs" / "job.json")]
    if job.kind == "prepare":
        return _prepare(job, configs, cache)
    print(f"By hand: python -m monai.bundle run --config_file {shlex.quote(json.dumps(configs))}", flush=True)
    return (_train if job.kind == "train" else _evaluate)(configs, places["output_dir"])


def _prepare(job: Job, configs: list[str], cache: Path) -> Result:
    preparation = ConfigWorkflow(configs).parser.get_parsed_content("preparation")
    dataset, drawn = job.data.path, []
    assert dataset is not None
    if job.data.phantoms:
        drawn.append(dataset / "manifest.csv")
        dataset.mkdir(parents=True, exist_ok=True)
        with FileLock(dataset / ".lock"):
            if not drawn[0].exists():
                write_phantoms(dataset, *job.data.phantoms)
    cases = load_dataset(dataset)
    studies = prepare_cohort(
        cases, preparation, cache, torch.get_num_threads(), gaps=Gaps(True, ShippedFinder())
    )
    failures = {study.case.case_id: study.reason for study in studies if study.path is None}
    return Result(drawn + [study.path for study in studies if study.path], _a_few(failures, job.data.studies))


def _train(configs: list[str], output: Path) -> Result:
    weights, header = output.parent / WEIGHTS, output / "training.json"
    if not (weights.exists() and _is_complete(header)):  # Else it was killed just short of its receipt.
        _run_config(configs, header, weights)
    return Result([weights], _failed_studies(output / "splits.csv"))


def _evaluate(configs: list[str], output: Path) -> Result:
    if output.exists():  # Without a receipt, this is what an interrupted or failed attempt left.
        shutil.rmtree(output)
    _run_config(configs, output / "run.json", output / "cases.csv")
    failed = _failed_studies(output / "cases.csv")
    read_measurements(output)
    return Result([output / "run.json", output / "cases.csv"], failed)


def _run_config(configs: list[str], header: Path, product: Path) -> None:
    search_path = list(sys.path)
    workflow = ConfigWorkflow(configs)
    try:
        workflow.initialize()
        workflow.run()
        workflow.finalize()
    except Exception as error:
        # A bundle that had to leave studies out writes everything, and then ends with this error.
        if not (isinstance(root_cause(error), InputError) and _is_complete(header) and product.exists()):
            raise
    finally:
        sys.path[:] = search_path


def _is_complete(header: Path) -> bool:
    return header.exists() and json.loads(header.read_bytes())["complete"]


def _failed_studies(path: Path) -> list[str]:
    table = read_table(path)
    failed = table[table["status"] == "failed"]
    return _a_few(dict(zip(failed["case_id"], failed["reason"], strict=True)), len(table))


def _a_few(failures: dict[str, str], total: int) -> list[str]:
    """A line for each study that failed, unless that is most of them."""
    lines = [f"{case_id}: {reason}" for case_id, reason in failures.items()]
    if 2 * len(lines) > total:
        raise InputError(f"{len(lines)} of {total} studies failed, such as {lines[0]}")
    return lines
