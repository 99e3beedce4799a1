PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST := "$(BIN)/python" -m pytest --dist loadfile --no-loadscope-reorder -rfEs
export PATH := $(BIN):$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: run test test-all lint

run: .venv/installed
	@"$(BIN)/kilnline" check
	@# A downloaded archive has no git repository, which DVC expects.
	@test -e .git || "$(BIN)/dvc" config --local core.no_scm true
	@"$(BIN)/kilnline" repair
	@"$(BIN)/dvc" repro
	@"$(BIN)/kilnline" summary

test: .venv/installed-dev
	$(PYTEST) -n 2 -m 'not slow' $(TESTS)

# Three workers for two cores, since many slow tests spend part of their time waiting for a server.
test-all: .venv/installed-dev
	$(PYTEST) -n 3 --durations 15 $(TESTS)

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/installed
