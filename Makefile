PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.base: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

# Box2D's build does not ask for SWIG, so it cannot be isolated.
.venv/.dev: .venv/.base
	$(BIN)/pip install -q swig setuptools
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation box2d-py==2.3.8
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
