PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check reports lock

# A small real model follows one SOP under both delivery modes. Running it again resumes.
demo: .venv/run
	$(BIN)/sopeval run --domain order_fulfillment --tasks generated --limit 3 --max-tokens 512 --out runs/demo

test: .venv/dev
	$(BIN)/pytest -n 2

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rebuild every table and plot in reports/, and the README's table, from the stored scores.
reports: .venv/run
	$(BIN)/python reports/build.py

# Rewrite the pins of indirect dependencies after a change to pyproject.toml.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet --no-compile ".[local,dask,dev]"
	build/lock/bin/pip list --format=freeze --exclude sopeval --exclude pip --exclude setuptools \
		| sed 's/+.*//' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[local]"
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[local,dask,dev]"
	touch $@ .venv/run
