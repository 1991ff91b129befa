PYTHON ?= python3
BIN := .venv/bin
MAMBA ?= micromamba
LABEL_ENV ?= .venv-label
NNUNET_ENV ?= .venv-nnunet
OLDEST_ENV ?= .venv-oldest
STUDIES ?= studies
DEVICE ?= cuda
BUNDLE := $(BIN)/python -m monai.bundle run --config_file bundles
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
QUICK_TESTS := tests/evidence tests/workflows tests/bundles/test_update.py \
	$(patsubst %,tests/networks/test_%.py,convolutions networks own scan) \
	$(patsubst %,tests/data/test_%.py,images layouts manifest preparation splits workbooks) \
	$(patsubst %,tests/analysis/test_%.py,decision paper_records picai regions shift statistics)
# conda-forge gives a CUDA build where the driver can run one.
with_torchvision = test -d $(1) || $(MAMBA) create --quiet --yes --prefix $(abspath $(1)) --channel conda-forge \
	python=3.11 pip 'pytorch=2.13.*' 'torchvision=0.28.*'

.PHONY: install configs demo quick test test-oldest gpu-check lint lint-pages benchmark label label-env nnunet-env

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# MONAI Label needs torchvision and pydicom 2, so it gets an environment of its own.
label-env: $(LABEL_ENV)/installed

$(LABEL_ENV)/installed: pyproject.toml
	$(call with_torchvision,$(LABEL_ENV))
	$(LABEL_ENV)/bin/python -m pip install --quiet --editable ".[label,nnunet]"
	$(LABEL_ENV)/bin/python -m pip install --quiet --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
	touch $@

# The real nnU-Net, for the tests of adoption and for the benchmarks.
nnunet-env:
	$(call with_torchvision,$(NNUNET_ENV))
	$(NNUNET_ENV)/bin/python -m pip install --quiet nnunetv2==2.8.1

label: label-env
	$(LABEL_ENV)/bin/cspca label "$(STUDIES)"

# MONAI has no includes, and this config must run as a single file.
configs: install
	cd bundles/p2a_refine/configs && $(abspath $(BIN))/python -c "from monai.bundle import ConfigParser as P; \
		P.export_config_file(P.load_config_files(['train.json', 'case_level.json']), 'train_case_level.json', indent=2)"

# Biome is one program, which needs no Node.
lint-pages:
	test -d .venv-biome || $(MAMBA) create --quiet --yes --prefix $(abspath .venv-biome) --channel conda-forge biome=2.4.10
	.venv-biome/bin/biome ci

demo: install
	$(BUNDLE)/p2a_refine/configs/train.json
	$(BUNDLE)/p2a_refine/configs/evaluate.json
	$(BIN)/python -m analysis report runs/p2a_refine/evaluate --out runs/report

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	$(PYTEST) $(QUICK_TESTS)

test: lint
	$(PYTEST)

# The oldest PyTorch that we support.
test-oldest:
	test -d $(OLDEST_ENV) || $(MAMBA) create --quiet --yes --prefix $(abspath $(OLDEST_ENV)) --channel conda-forge \
		python=3.11 pip 'pytorch=2.8.*=cpu*'
	$(OLDEST_ENV)/bin/python -m pip install --quiet --editable . hypothesis pytest-timeout pytest-xdist
	CSPCA_TEST_DEVICE=cpu $(OLDEST_ENV)/bin/pytest tests/bundles/test_second_device.py tests/networks/test_networks.py \
		tests/bundles/test_multi_gpu.py::test_ranks_augment_differently_and_end_with_the_same_weights

gpu-check: install
	$(BIN)/cspca doctor --device $(DEVICE)
	CSPCA_TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/bundles/test_second_device.py
	$(BIN)/python -m benchmarks.feeding
	$(BIN)/python -m benchmarks.network_speed --compile

# OpenVINO's own requirements would add its telemetry.
benchmark: install
	$(BIN)/python -m pip install --quiet picai_prep
	$(BIN)/python -m pip install --quiet --no-deps openvino
	set -e; for name in network_speed preparation analysis_speed one_study commands scaling; do \
		$(BIN)/python -m benchmarks.$$name; \
	done
