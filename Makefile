PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test lint bench gpu

demo: $(VENV)/.installed
	$(BIN)/cov-engine demo --out out

# The workers share the cores, so their idle threads must not spin.
test: $(VENV)/.installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 -p no:benchmark

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/cov-engine bench --out out/bench

# The GPU tests and the headline figures. It uses $(PYTHON) as it is, and compiles nothing.
gpu: export PYTHONPATH := .:kernels$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(PYTHON) -m pytest -n 6 -p no:benchmark -k "triton or cuda" tests/kernels tests/test_cuda.py tests/test_fusing.py tests/test_decoder.py
	$(PYTHON) -m cov_engine bench --sentence plain --batch 1 --out out/peers
	$(PYTHON) -m cov_engine bench --model lvm-7b --work sentences --batch 64 --peers --repeats 1 --out out/batch
	$(PYTHON) -m cov_engine bench --model lvm-7b --work sentences --sentence plain --batch 1 --peers \
		--precision bf16 int8 fp8 int4 --out out/precisions

# Editable, so Python changes need no reinstall; a change to the C++ rebuilds it.
$(VENV)/.installed: $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]'
	touch $@
