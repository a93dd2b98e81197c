PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo bench lint test

install: $(INSTALLED)

# torch goes first, at its pinned version, so that nothing else pulls in another build of it.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard src/kvboost/kernels/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo bench: install
	$(BIN)/kvboost $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q
