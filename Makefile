# `make demo` and `make test` need only Python 3.14. Each sets up what it needs in $(VENV).
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= dev
PINS ?= --constraint constraints.txt
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python $(PINS)
DEMO := $(BIN)/bdqn train DeepSea-20 --num-seeds 4 --total-timesteps 15000 --resume

.PHONY: demo test lint docs constraints

demo: $(VENV)/.installed
	$(DEMO) --algorithm bootstrapped --run-dir runs/demo/bootstrapped
	$(DEMO) --algorithm dqn --run-dir runs/demo/dqn
	$(BIN)/bdqn plot runs/demo/bootstrapped runs/demo/dqn --kind diagnostics --output runs/demo/deep-sea.png

# Without cached bytecode, each process that a test starts would spend seconds more on imports.
test: $(VENV)/.developed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(TESTS)

lint: $(VENV)/.developed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.developed
	$(BIN)/python docs/keywords_module.py | $(BIN)/ruff format - > src/bdqn_jax/settings/keywords.py
	$(BIN)/python docs/settings_page.py > docs/settings.md

# rlax brings tfp-nightly, whose old releases are deleted, so it stays unpinned.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --python $(BIN)/python --extra dev \
		--no-emit-package tfp-nightly --no-header --no-annotate -o constraints.txt pyproject.toml

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.developed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@
