"""Plans for tests, and the command as a user starts it."""

import json
import subprocess
import sys
import time

NARROW = {
    "backbone_def": {
        "_target_": "cspca.networks.OwnNetwork",
        "network": {
            "_target_": "monai.networks.nets.DynUNet",
            "spatial_dims": 3,
            "in_channels": 3,
            "out_channels": 2,
            "kernel_size": [3, 3, 3, 3],
            "strides": [1, 2, 2, 2],
            "upsample_kernel_size": [2, 2, 2],
            "filters": [4, 4, 8, 8],
        },
        "decoder_layers": ["upsamples.2", "upsamples.1", "upsamples.0"],
        "probe_shape": [8, 24, 24],
    }
}


def write_plan(folder, **plan):
    (folder / "narrow.json").write_text(json.dumps(NARROW))
    (folder / "plan.json").write_text(json.dumps({"networks": {"narrow": "narrow.json"}} | plan, indent=2))
    return folder / "plan.json"


def start(plan, out, *options):
    command = [sys.executable, "-m", "cspca.cli", "study", plan, "--out", out, *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    try:
        printed, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    return process.returncode, printed


def wait_for(find, process):
    while not (found := find()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    return found


def jobs_of(out):
    return {job["name"]: job for job in json.loads((out / "study.json").read_bytes())["jobs"]}


def receipts(out):
    return {path: path.read_bytes() for path in out.glob("jobs/**/done.json")}


def tables(out):
    return {path.name: path.read_bytes() for path in (out / "report" / "tables").glob("*.csv")}
