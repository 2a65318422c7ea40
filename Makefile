# The interpreter whose torch and Triton, if it has them, .venv will use.
PYTHON ?= python3

.PHONY: run test test-slow lint entry setup

run: setup
	.venv/bin/python eval.py test

PYTEST = PATH="$(CURDIR)/.venv/bin:$$PATH" OMP_NUM_THREADS=1 \
	.venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: setup
	$(PYTEST)

test-slow: setup
	$(PYTEST) -m slow

lint: setup
	.venv/bin/python -m ruff check
	.venv/bin/python -m ruff format --check
	.venv/bin/python -m mypy
	.venv/bin/lint-imports --no-cache --no-logo

entry:
	$(PYTHON) scripts/paste_kernel.py

setup: .venv/.ready

.venv/.ready: pyproject.toml scripts/set_up.py
	$(PYTHON) scripts/set_up.py
	@touch $@
