PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/cov-engine demo --out out

test: $(VENV)/.installed
	$(BIN)/pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/decoder.py

# Editable, so Python changes need no reinstall; a change to the C++ rebuilds it.
$(VENV)/.installed: $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]'
	touch $@
