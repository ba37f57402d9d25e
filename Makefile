PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint api benchmarks figures

demo: .venv/.installed
	$(BIN)/jaxrl-poison simulate reservoir

test: .venv/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/.installed-dev
	$(BIN)/python docs/generate_api.py

benchmarks: .venv/.installed-benchmarks
	$(BIN)/python benchmarks/speed.py

figures: .venv/.installed
	$(BIN)/python benchmarks/figures.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
