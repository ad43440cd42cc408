# Each target makes .venv and installs what it needs with pip.
# PYTHON=/path/to/python uses that interpreter instead, and INSTALL=no leaves it as it is.
PYTHON ?= .venv/bin/python
INSTALL ?= yes
PYTEST_ARGS ?=
RUN = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
PYTEST = $(RUN) -m pytest -n auto --maxprocesses 16 --dist worksteal
# Without this pip may replace an installed torch, to suit the latest torchvision.
KEEP_TORCH = $(shell $(PYTHON) -m pip list --format freeze 2>/dev/null | grep '^torch==')

.PHONY: demo test test-all test-gpu stress sanitize lint surface bench

ifeq ($(value FILE),)
demo: install-plot
	$(RUN) examples/heat_map.py
else
# Through the environment, so that the name may hold any character. DEMO_ARGS takes flags of `tiles`.
demo: export DEMO_FILE := $(value FILE)
demo: install-plot,io
	$(RUN) -m torchframes tiles $(DEMO_ARGS) -o tile_means.png --overwrite -- "$$DEMO_FILE"
	@echo Saved tile_means.png
endif

# The quick run. docs/development.md says how its cases are chosen.
test: install-test
	$(PYTEST) $(PYTEST_ARGS)

test-all: install-test
	$(PYTEST) --all $(PYTEST_ARGS)

# The workers already fill the cores, so each gets few threads.
test-gpu: install-test
	OMP_NUM_THREADS=2 TORCHINDUCTOR_COMPILE_THREADS=1 $(PYTEST) --require-gpu $(PYTEST_ARGS)

# Every drawn case on CUDA, the CPU and the oracle. PYTEST_ARGS=--stress-run=1 draws another set.
stress: install-test
	$(RUN) -m pytest -n logical --maxprocesses 14 --dist worksteal --require-gpu --stress \
		tests/stress/test_drawn.py $(PYTEST_ARGS)

# Run `make stress` first, which compiles the kernels. SANITIZE_ARGS="--seconds 100" checks more.
sanitize: install-test
	$(RUN) tests/stress/sanitize.py $(SANITIZE_ARGS)

lint: install-lint
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command as main; main()"

# Stores the public interface for its test, after you add to it.
surface: install-test
	$(RUN) tests/support/public_surface.py

bench: install-bench
	$(RUN) -m benchmarks

install-%: $(filter .venv/bin/python,$(PYTHON))
ifeq ($(INSTALL),yes)
	$(PYTHON) -m pip install --disable-pip-version-check --quiet --editable ".[$*]" $(KEEP_TORCH)
endif
	@:

.PRECIOUS: .venv/bin/python
.venv/bin/python:
	python3 -m venv .venv || { rm -rf .venv; exit 1; }
