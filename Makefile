PYTHON ?= python3
BIN := .venv/bin
BASE := .venv/base
INSTALLED := .venv/installed
FLOORS := .venv/floors
NATIVE_SOURCES := setup.py $(wildcard src/kvboost/kernels/csrc/*)
# By default xdist would leave the files of few and slow tests for last, with one core idle.
PYTEST_FLAGS := -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install llama demo bench lint test test-floors test-gpu test-packaging

install: $(INSTALLED)

# torch goes first, at its pinned version, so that nothing else pulls in another build of it.
$(BASE): pyproject.toml constraints.txt $(NATIVE_SOURCES)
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

test: lint
	$(BIN)/pytest $(PYTEST_FLAGS)

test-packaging: install
	scripts/check_packaging.sh

# The floors come from pyproject.toml. Triton and the Hub client must follow torch and transformers,
# so they lose their pins; every other package keeps its own.
$(FLOORS)/constraints.txt: pyproject.toml constraints.txt
	mkdir -p $(FLOORS)
	grep -vE '^(#|(torch|transformers|triton|huggingface_hub)==)' constraints.txt > $@
	grep -oE '"(torch|transformers)>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' >> $@

$(FLOORS)/installed: $(FLOORS)/constraints.txt $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet --constraint $< torch
	$(FLOORS)/bin/pip install --quiet --constraint $< --editable '.[dev]'
	touch $@

test-floors: $(FLOORS)/installed
	$(FLOORS)/bin/pytest $(PYTEST_FLAGS)

# test-gpu installs and downloads nothing. It runs on PYTHON if that is given, or else on .venv's.
GPU_PYTHON := $(PYTHON)
ifeq ($(origin PYTHON),file)
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
endif
DEVICE ?= cuda
RANDOM_MODEL := build/random-3b
MODEL ?= $(RANDOM_MODEL)
BENCH_FLAGS ?=

IS_INSTALLED = $(shell $(GPU_PYTHON) -c 'import kvboost' 2> /dev/null && echo yes)
GPU_ENV = HF_HUB_OFFLINE=1 $(if $(IS_INSTALLED),,PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}")
ifeq ($(DEVICE),cpu)
GPU_ENV += CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 KVBOOST_KERNELS=triton
endif
GPU_RUN = $(GPU_ENV) $(GPU_PYTHON) -m

# doctor fails if the device is missing, where the tests alone would pass on Triton's interpreter.
test-gpu:
	$(GPU_RUN) kvboost doctor --device $(DEVICE)
	$(GPU_RUN) pytest -q -ra tests/gpu tests/model/test_parallel.py
ifeq ($(MODEL),$(RANDOM_MODEL))
	[ -e $(MODEL)/tokenizer.json ] || $(GPU_RUN) scripts.random_3b $(MODEL)
endif
	$(GPU_RUN) kvboost bench --device $(DEVICE) --model $(MODEL) --peer transformers --part race $(BENCH_FLAGS)
