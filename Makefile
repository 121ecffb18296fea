PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-gpu accuracy test-cluster test-stacks bench soak dashboards docs dev

demo: .venv/.base
	@$(BIN)/python scripts/demo.py

test: dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: dev
	$(BIN)/pytest -m gpu

accuracy: dev
	$(BIN)/python -m benchmarks.accuracy

test-cluster: dev
	scripts/install-tools cluster
	$(BIN)/pytest -m cluster

test-stacks: .venv-stacks/.installed
	PATH="$(CURDIR)/.venv-stacks/bin:$$PATH" .venv-stacks/bin/pytest -m stacks

bench: dev .venv-stacks/.installed
	STACKS_PYTHON=$(CURDIR)/.venv-stacks/bin/python $(BIN)/python -m benchmarks.bench

soak: dev
	$(BIN)/python -m benchmarks.soak

dashboards: dev
	$(BIN)/python -m grafana.build

docs: .venv/.base
	$(BIN)/python -m gpuprobe.job.json_schema >docs/job.schema.json
	$(BIN)/python -m gpuprobe.job.reference docs/jobs.md
	$(BIN)/python -m gpuprobe.serve.reference docs/metrics.md
	$(BIN)/python scripts/reference.py >docs/commands.md

dev: .venv/.dev
	@scripts/install-packages
	@scripts/install-tools

.venv/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv || { scripts/install-packages python3-venv && $(PYTHON) -m venv .venv; }
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q gpuprobe
	@touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --group lint --group test --group frameworks
	@touch $@

# These have an environment of their own, because accelerate imports DeepSpeed wherever that is installed, which would
# slow every test.
.venv-stacks/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-stacks
	.venv-stacks/bin/pip install --quiet --upgrade 'pip>=25.1'
	.venv-stacks/bin/pip install --quiet --editable . --group stacks
	@touch $@
