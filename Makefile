PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start many processes. Without bytecode, each would spend seconds compiling JAX's sources.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-core lint

# Train on the sample that comes with the package.
demo: $(VENV)/has-core
	$(BIN)/jflaxit run fashion-class --sample --epochs 3
	@echo "That command is in $(BIN); for every run at once: $(BIN)/tensorboard --logdir log"

# The whole suite, against PyTorch, TensorFlow and the other real libraries. It needs Python 3.14.
test: $(VENV)/has-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# The part that needs none of those, or of that the files and folders in TESTS.
test-core: $(VENV)/has-test
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not extended" $(TESTS)

# The manual as a site, with the API reference. Any warning fails it.
docs: $(VENV)/has-dev
	$(BIN)/sphinx-build -q -W docs build/docs
	@echo "Open build/docs/index.html"

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

# The extras are gigabytes of modules, few of which the tests import.
$(VENV)/has-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e ".[$*]"
	@touch $@ $(VENV)/has-core
