# Each target makes the virtual environment in .venv and installs what it needs there.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
OLDEST := lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0

.PHONY: demo test test-oldest lint bench

demo: .venv/has-report
	$(BIN)/python examples/train.py fit --config examples/config.yaml $(ARGS)
	@echo "See the histograms with: $(BIN)/tensorboard --logdir lightning_logs"

test: .venv/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

test-oldest: .venv/has-test .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not integration" $(ARGS)

lint: .venv/has-lint .venv/has-report
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/has-test
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e ".[$*]"
	touch $@

# The oldest supported Lightning, in a folder that goes ahead of the installed one.
.venv/oldest: Makefile | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --target $@ $(OLDEST)
