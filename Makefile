PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: bench test pytest lint chromium

bench: .venv/installed
	$(BIN)/sparse-compile run $(ARGS)

test:
	$(MAKE) --no-print-directory --jobs 2 chromium lint pytest

# ARGS="-m slow" runs the tests that are left out here.
pytest: .venv/installed .venv/tools .venv/triton chromium
	$(BIN)/python -m compileall -q sparse_compile
	PATH="$$PATH:$(CURDIR)/.venv/tools/bin" TRITON_FOLDER="$(CURDIR)/.venv/triton" OMP_NUM_THREADS=1 \
		$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not slow" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# pip would compile every module, on one core.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[dev,bitsandbytes,torchao,transformers]"
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests?/|/transformers/models/|/plotly/|/py3[0-9]+_' .venv/lib
	touch $@

# actionlint checks the workflows. With neither it nor micromamba, that one test is skipped, and says so.
.venv/tools: | .venv/installed
	if ! command -v actionlint && command -v micromamba; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge actionlint; \
	fi

# A CPU build of torch brings no Triton. The tests' own lies apart, so that it is no part of the measured stack.
.venv/triton: | .venv/installed
	$(BIN)/python -c "import triton" 2> /dev/null || $(BIN)/pip install --quiet --no-compile --target $@ triton

# The site's tests drive the Chromium that is on PATH, or the one that CHROMIUM names.
chromium:
	@command -v "$${CHROMIUM:-chromium}" > /dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && \
		apt-get install -qq --no-install-recommends chromium fonts-dejavu-core > /dev/null; } || \
		{ echo "The tests need Chromium: sudo apt-get install chromium, or set CHROMIUM to its path" >&2; exit 1; }
