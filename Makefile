PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/base
INSTALLED := .venv/installed

.PHONY: install llama demo bench lint test test-gpu test-packaging

install: $(INSTALLED)

# torch goes first, at its pinned version, so that nothing else pulls in another build of it.
$(BASE): pyproject.toml setup.py constraints.txt $(wildcard src/kvboost/kernels/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# Every extra but llama.cpp, and what the tests need.
$(INSTALLED): $(BASE)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The benchmark's other peer. pip compiles it for this processor, which takes minutes.
llama: install
	CMAKE_ARGS=-DLLAVA_BUILD=OFF CMAKE_BUILD_PARALLEL_LEVEL=$$(getconf _NPROCESSORS_ONLN) \
		$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[llama]'

demo: $(BASE)
	$(BIN)/kvboost demo

bench: llama
	$(BIN)/kvboost bench

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# By default xdist would leave the files of few and slow tests for last, with one core idle.
test: lint
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-packaging: install
	scripts/check_packaging.sh

# On a real card. The benchmark's model is random, in Qwen2.5-3B's shapes, unless MODEL names one.
MODEL ?= .venv/random-3b
test-gpu: install
	$(BIN)/kvboost doctor --device cuda
	$(BIN)/pytest -q tests/gpu tests/model/test_parallel.py
	[ -e $(MODEL) ] || [ $(MODEL) != .venv/random-3b ] || $(BIN)/python -m scripts.random_3b $(MODEL)
	$(BIN)/kvboost bench --device cuda --model $(MODEL) --peer transformers --part race
