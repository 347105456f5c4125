# Each target sets up .venv by itself, given Python 3.11 or later, make and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.dev
NATIVE := $(wildcard device_targets/edgefleet_targets/*/native/*)
# More workers than the two cores of a small machine, because many tests wait on a server.
PYTEST := $(BIN)/pytest -n 4 --dist worksteal --durations 40

# The tests start thousands of processes, and pip compiles nothing ahead for them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test test-full test-heavy bench wheels pins

setup: $(READY)

# Installs the extra of that name, so the demo does without the development tools.
.venv/.demo .venv/.dev: .venv/.%: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt -e '.[$*]'
	touch $@

demo: .venv/.demo
	$(BIN)/edgefleet demo $(ARGS)

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) $(ARGS)

test-heavy: $(READY)
	$(BIN)/pytest -m heavy $(ARGS)

test-full: lint test-heavy
	$(PYTEST) -m 'not heavy' $(ARGS)
	$(PYTEST) --engines $(ARGS)

BENCHMARKS ?= preprocess neon sound serving shadow device_timing builder fastest shrinking known_answers decoding poses tiling generation transcription deltas transfer encryption soak gates counts_gate mistakes counting cameras capture dashboard samples scale busy_fleet settings sealing
bench: $(READY)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# From the last commit, because cibuildwheel would copy all of .venv into each container.
wheels: $(READY)
	mkdir -p build
	git archive --prefix=edgefleet/ --output=build/source.tar.gz HEAD
	$(BIN)/cibuildwheel --platform linux --output-dir dist $(ARGS) build/source.tar.gz

# Records the versions that are installed now as the ones that CI uses.
pins: $(READY)
	$(BIN)/pip list --format freeze --exclude edgefleet --exclude pip > constraints.txt
