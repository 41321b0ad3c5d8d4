# Each target sets up what it needs in $(VENV). Each is also a plain `python -m ...` command, shown as it runs,
# for an environment that already has the dependencies. ARGS is passed on to that command.
PYTHON ?= python3
VENV ?= .venv
# Versions to hold the environment to, as pip requirements.
PINS ?=
ARGS ?=
RUN := $(VENV)/bin/python -m

.PHONY: demo test lint kernel-report gpu-check bench tune profile report

demo: $(VENV)/has-package
	$(RUN) fusedml pretrain --out runs/demo-$(shell date +%Y%m%d-%H%M%S) $(ARGS)

test: $(VENV)/has-test
	$(RUN) pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/has-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(VENV)/bin/lint-imports

kernel-report: $(VENV)/has-test
	$(RUN) tests.support.kernel_report $(ARGS)

gpu-check: $(VENV)/has-test
	$(RUN) benchmarks.gpu_check $(ARGS)

bench: $(VENV)/has-bench
	$(RUN) benchmarks $(ARGS)

tune profile report: $(VENV)/has-test
	$(RUN) benchmarks.$@ $(ARGS)

$(VENV)/has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --editable . $(PINS)
	@touch $@

$(addprefix $(VENV)/has-,test lint bench): $(VENV)/has-%: $(VENV)/has-package
	$(RUN) pip install --quiet --editable ".[$*]" $(PINS)
	@touch $@
