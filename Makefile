# Each target makes the virtual environment in .venv and installs what it needs there.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
OLDEST := lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0
# Ranks are forked, which autograd refuses once it has seen a GPU. `make gpu` runs the tests that need one.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q -n auto --maxprocesses 4
QUICK := tests/core tests/test_properties.py tests/test_compatibility.py tests/trainer/test_promises.py \
	tests/callbacks/test_accumulation.py tests/callbacks/test_accumulation_range.py tests/callbacks/test_guard.py
OLDEST_TORCH_SAMPLE := tests/core tests/distributed/test_ddp.py tests/model tests/ops tests/test_compatibility.py \
	tests/test_support.py tests/trainer/test_own_backward.py tests/trainer/test_statistics_watch.py
NEWEST_TORCH ?= 2.16.0
SOAK ?= 10000
# Version 0.1.0.
RELEASE := 0c31786


.PHONY: demo test test-quick test-oldest test-oldest-torch test-newest-torch test-simulated test-ecosystem
.PHONY: test-deepspeed soak gpu lint bench bench-release

demo: .venv/has-report
	$(BIN)/python examples/train.py fit --config examples/config.yaml $(ARGS)
	@echo "See the histograms with: $(BIN)/tensorboard --logdir lightning_logs"

test: .venv/has-test
	$(PYTEST) $(ARGS)

test-quick: .venv/has-test
	$(PYTEST) -m "not integration" $(QUICK) $(ARGS)

test-oldest: .venv/has-test .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) -m "not integration" $(ARGS)

# A sample, with multi-rank tests. On torch 2.6, FSDP2 does not run on a CPU, and torch's own warnings differ.
test-oldest-torch: .venv/oldest-torch
	PYTHONPATH=$(CURDIR) $</bin/python -m pytest -q -n auto --maxprocesses 4 -m "not integration" -k "not fsdp2" \
		-o filterwarnings=error::lightning_gradkit.GradKitWarning $(OLDEST_TORCH_SAMPLE) $(ARGS)

# Not in CI, since PyPI's torch comes with 3 GB of CUDA libraries.
test-newest-torch: .venv/torch-$(NEWEST_TORCH)
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR) $</bin/python -m pytest -q -n auto --maxprocesses 4 -m "not integration" $(ARGS)
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR) $</bin/python -m pytest -q tests/simulated $(ARGS)

test-simulated: .venv/has-test
	$(BIN)/python -m pytest -q tests/simulated $(ARGS)

test-ecosystem: .venv/has-test .venv/ecosystem .venv/vision
	PYTHONPATH=$(CURDIR)/.venv/ecosystem $(PYTEST) tests/ecosystem $(ARGS)

# Each test has two ranks already, so the tests run in turn.
test-deepspeed: .venv/has-test .venv/deepspeed
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/.venv/deepspeed $(BIN)/python -m pytest -q tests/deepspeed $(ARGS)

soak: .venv/has-test
	SOAK=$(SOAK) $(PYTEST) tests/test_properties.py tests/distributed/test_faults.py \
		tests/distributed/test_chunked_shards.py $(ARGS)

# Uses the machine's own Python, since a GPU machine has its own build of torch and may have no network.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: .venv/has-lint .venv/has-report
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/has-test
	$(BIN)/python -m benchmarks $(ARGS)

bench-release: .venv/has-test .venv/release
	$(BIN)/python -m benchmarks.release $(CURDIR)/.venv/release $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e ".[$*]"
	touch $@

# The oldest supported Lightning, in a folder that goes ahead of the installed one.
.venv/oldest: Makefile | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --target $@ $(OLDEST)

# The release, and the one library that only it needs.
.venv/release: Makefile | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --target $@ google-crc32c
	git archive $(RELEASE) lightning_gradkit | tar -x -C $@

# Other projects' libraries, in a folder that only their tests see.
.venv/ecosystem: tests/ecosystem/requirements.txt | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --target $@ -r $<

.venv/vision: tests/ecosystem/requirements-vision.txt | $(BIN)/python
	rm -rf $@
	$(INSTALL) --no-deps --target $@ -r $<

# PyPI has no CPU build of the oldest supported torch, and conda-forge does.
.venv/oldest-torch: | $(BIN)/python
	rm -rf $@
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge python=3.11 "pytorch=2.6.0=cpu_generic*" pip
	$@/bin/python -m pip install --quiet --disable-pip-version-check torch==2.6.0 $(OLDEST) torchmetrics tensorboard \
		"jsonargparse[signatures]<5" matplotlib pytest pytest-timeout pytest-xdist

# One release of torch, in an environment of its own.
.venv/torch-%: | $(BIN)/python
	rm -rf $@
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@/bin/python torch==$* lightning pytorch-lightning torchmetrics tensorboard \
		"jsonargparse[signatures]<5" matplotlib pytest pytest-timeout pytest-xdist

# DeepSpeed without its compiled operators, in a folder that only its tests see.
.venv/deepspeed: tests/deepspeed/requirements.txt | .venv/has-test
	rm -rf $@
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) --no-deps --no-build-isolation --target $@ -r $<
