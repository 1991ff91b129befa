"""Fitting the handlers that MONAI's `--tracking mlflow` adds to these configs."""

import os
from pathlib import Path

from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS
from monai.utils import path_to_sqlite_uri

from analysis.optional import require_extra
from cspca.runner.config import RunningConfig

_DEFAULTS: dict = DEFAULT_MLFLOW_SETTINGS["configs"]  # type: ignore[assignment]


def fit_tracking(config: RunningConfig) -> None:
    """MONAI's defaults take `output_dir` for text, and the trainer's output for a list of samples."""
    content = config.content
    if "tracking_uri" not in content:
        return
    require_extra("tracking", "--tracking", "mlflow")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # It would report its use to its makers.
    mended: dict[str, object] = {"save_execute_config": None}  # It would upload local paths.
    if content["tracking_uri"] == _DEFAULTS["tracking_uri"]:
        folder = Path(config.parser.get_parsed_content("output_path"))
        folder.mkdir(parents=True, exist_ok=True)
        mended["tracking_uri"] = path_to_sqlite_uri(folder / "mlruns.db")
    for place, handler in enumerate(config.parser.get("train::handlers") or ()):
        if (
            isinstance(handler, dict)
            and handler.get("output_transform") == _DEFAULTS["trainer"]["output_transform"]
        ):
            mended[f"train::handlers::{place}::output_transform"] = "$lambda output: output['loss']"
    config.override(mended)
