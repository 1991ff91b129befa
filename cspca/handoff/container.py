"""The files that make a whole export a container build context."""

import sys

_DOCKERFILE = """\
# Research software, not a medical device. README.md says how to build and run it.
ARG BASE=python:{python}-slim-bookworm
FROM $BASE
# For a GPU, set this to nothing: pip's usual torch is a CUDA build, and brings its own CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/cspca
COPY requirements.txt constraints.txt ./
RUN python3 -m venv /opt/venv \\
    && pip install --no-cache-dir --no-deps -c constraints.txt torch \\
        ${{TORCH_INDEX:+--index-url "$TORCH_INDEX"}} \\
    && pip install --no-cache-dir -r requirements.txt -c constraints.txt

COPY --chmod=755 . .
# A read-only root can keep no bytecode, and would compile it at every start.
RUN python -m compileall -q analysis cspca \\
    && useradd --uid 1000 --user-group --no-create-home --home-dir /tmp cspca \\
    && install -d -o cspca -g cspca /input /output

USER 1000:1000
ENTRYPOINT ["sh", "/opt/cspca/entrypoint.sh"]
CMD ["challenge"]
"""

_ENTRYPOINT = """\
#!/bin/sh
# The container's command. It writes to /output and to the temporary folder alone.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
bundle="$here/bundles/{bundle}"
export PYTHONPATH="$here" PYTHONUNBUFFERED=1 HOME="${{TMPDIR:-/tmp}}"
# torch asks for the user's name, and `docker run --user` may give a number that has none.
export USER="${{USER:-cspca}}"

use=${{1:-challenge}}
[ $# -eq 0 ] || shift
case $use in
challenge) exec python -m cspca.cli challenge --bundle "$bundle" "$@" ;;
watch) exec python -m cspca.cli watch --bundle "$bundle" --out /output "$@" ;;
infer)
    exec python -m monai.bundle run --config_file "$bundle/configs/inference.json" \\
        --dataset_dir /input --output_dir /output/run --cache_dir /output/cache "$@" ;;
*) echo "error: the uses are challenge, watch URL and infer, not '$use'" >&2; exit 2 ;;
esac
"""

_IGNORED = """\
# Only what is named goes in, so that no scan, run or training record from this folder ends up in an image.
*
!analysis
!cspca
!cspca-*.dist-info
!constraints.txt
!entrypoint.sh
!provenance.json
!requirements.txt
!bundles/{bundle}/LICENSE
!bundles/{bundle}/configs
!bundles/{bundle}/docs/README.md
!bundles/{bundle}/models
bundles/{bundle}/models/earlier
bundles/{bundle}/models/records/*
# An ensemble's calibration.
!bundles/{bundle}/models/records/ensemble-*.json
"""


def container_files(bundle: str) -> dict[str, str]:
    """The image gets this Python, for which the pinned versions are known to exist."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    templates = {"Dockerfile": _DOCKERFILE, "entrypoint.sh": _ENTRYPOINT, ".dockerignore": _IGNORED}
    return {name: template.format(bundle=bundle, python=python) for name, template in templates.items()}
