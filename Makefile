PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install llama demo bench lint test

install: $(INSTALLED)

# torch goes first, at its pinned version, so that nothing else pulls in another build of it.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard src/kvboost/kernels/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The benchmark's other peer. pip compiles it for this processor, which takes minutes.
llama: install
	CMAKE_ARGS=-DLLAVA_BUILD=OFF CMAKE_BUILD_PARALLEL_LEVEL=$$(getconf _NPROCESSORS_ONLN) \
		$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[llama]'

demo: install
	$(BIN)/kvboost demo

bench: llama
	$(BIN)/kvboost bench

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q
