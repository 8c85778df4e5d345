PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	test -f demo/config.yaml || $(BIN)/automc init demo
	$(BIN)/automc search demo/config.yaml

test: .venv/installed
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@# pip would compile on one core, the packages' own tests included. A few files are not for this Python, and fail.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib automc || true
	touch $@
