PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint

demo: .venv/base
	test -f demo/config.yaml || $(BIN)/automc init demo
	$(BIN)/automc search demo/config.yaml

test:
	$(MAKE) --jobs 2 .venv/llamacpp
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo needs none of the extras, nor the tools that test them.
.venv/base: PACKAGE := .
.venv/installed: PACKAGE := .[dev]
.venv/base .venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv. The first time, that is several GB, mostly PyTorch, and takes some minutes."
	$(BIN)/pip install --quiet --no-compile --editable '$(PACKAGE)'
	@# pip would compile on one core, the packages' own tests included. A few files are not for this Python, and fail.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib automc || true
	touch $@

# llama.cpp takes minutes to compile, so only the tests wait for it, and it is built while the rest is installed.
.venv/wheels/built: | $(BIN)/pip
	CMAKE_ARGS="-DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/.ci/llama_cpp.cmake'" \
		$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(@D) "$$(grep -o 'llama-cpp-python[^"]*' pyproject.toml)"
	touch $@

.venv/llamacpp: .venv/installed .venv/wheels/built
	$(BIN)/pip install --quiet --find-links .venv/wheels --editable '.[llamacpp]'
	touch $@

.venv-oldest/installed: pyproject.toml .ci/oldest.txt .venv/wheels/built
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --find-links .venv/wheels --requirement .ci/oldest.txt --editable '.[dev,llamacpp]'
	touch $@
