# Each target installs what it needs into $(VENV). PINS adds requirements: make test PINS="torch==2.14.1".
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin

# Python:torch pairs for `make versions`.
VERSIONS ?= 3.10:2.9.1 3.13:2.14.1 3.11:2.13.0

.PHONY: demo test lint bench versions installed

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-with-extras
	$(BIN)/python -m pytest -n auto

lint: $(VENV)/.installed-with-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-with-extras
	$(BIN)/python -m benchmarks

# Needs python3.10 and so on, in PATH or in pyenv. The model libraries tie down torch, so their tests are skipped here.
versions:
	@set -e; for pair in $(VERSIONS); do \
		python=$${pair%%:*}; torch=$${pair##*:}; venv=.venv-$$python-$$torch; \
		echo "== Python $$python, torch $$torch"; \
		test -x $$venv/bin/python || PYENV_VERSION=$$python python$$python -m venv $$venv; \
		$$venv/bin/python -m pip install --quiet -e '.[test]' torch==$$torch; \
		$$venv/bin/python -m pytest -q -n auto; \
	done

installed:
	PYTHON=$(PYTHON) .ci/installed $(PINS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e . $(PINS)
	touch $@

$(VENV)/.installed-with-extras: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[test,models,onnx]' $(PINS)
	touch $@ $(VENV)/.installed
