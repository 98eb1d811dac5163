PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test lint bench lock pango

demo: .venv/runtime pango
	$(BIN)/governance demo

test: .venv/dev pango
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev pango
	$(BIN)/python -m tests.benchmarks

# Needs uv.
lock:
	uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.15 --upgrade --no-header --no-annotate -o requirements-dev.lock
	uv pip compile -q pyproject.toml -c requirements-dev.lock --universal --python-version 3.15 --upgrade --no-header --no-annotate -o requirements.lock

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or newer is needed: make PYTHON=python3.15")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(SUDO) apt-get update && $(SUDO) apt-get install -y python3.15-venv python3.15-dev; }
	$(PYTHON) -m venv .venv

.venv/runtime: requirements.lock pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -r requirements.lock -e .
	@$(BIN)/python -m compileall -q governance
	@touch $@

# empulse, a reference for the tests, has no wheel for this Python, so pip compiles it.
.venv/dev: requirements-dev.lock .venv/runtime
	@command -v c++ >/dev/null || { $(SUDO) apt-get update && $(SUDO) apt-get install -y build-essential; }
	$(BIN)/pip install -q -r requirements-dev.lock
	@touch $@

# WeasyPrint draws text through Pango, which pip cannot install.
pango: .venv/runtime
	@$(BIN)/python -c 'import weasyprint' >/dev/null 2>&1 || \
	if command -v brew >/dev/null; then brew install pango; \
	else $(SUDO) apt-get update && $(SUDO) apt-get install -y libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0 fonts-dejavu-core; fi
