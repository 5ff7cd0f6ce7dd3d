VENV := .venv
PYTHON := $(VENV)/bin/python
READY := $(VENV)/.ready

.PHONY: setup demo test test-slow test-torch lint bench

setup: $(READY)

$(READY): requirements.txt pyproject.toml tools/setup_venv.sh
	sh tools/setup_venv.sh $(VENV)
	touch $@

demo: $(READY)
	$(PYTHON) -m fedcomp demo

# Tests start hundreds of processes. Each would otherwise compile the source, if Python may not write
# bytecode, and keep BLAS threads spinning.
PYTEST := $(PYTHON) -m compileall -q fedcomp tests && OPENBLAS_NUM_THREADS=1 \
	FEDCOMP_POSTGRES="$$(sh tools/postgres.sh)" \
	$(PYTHON) -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

# PyTorch is large, so it goes into an environment of its own, which also sees .venv's packages.
TORCH_VENV := .venv-torch

$(TORCH_VENV)/.ready: $(READY) tools/setup_torch_venv.sh
	sh tools/setup_torch_venv.sh $(VENV) $(TORCH_VENV)
	touch $@

test-torch: $(TORCH_VENV)/.ready
	$(TORCH_VENV)/bin/python -m pytest -q tests/learning/test_pytorch*.py tests/learning/test_hugging_face.py

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports
	$(PYTHON) tools/check_import_cycles.py
	$(PYTHON) tools/generate_protos.py --check

# `make bench ONLY="features reading"` runs some.
bench: $(TORCH_VENV)/.ready
	$(PYTHON) -m benchmarks $(ONLY)
