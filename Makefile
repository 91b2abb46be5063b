PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint stubs device

# make demo FILE=book.txt
demo: device
	$(BIN)/python docs/examples/train_text.py $(if $(FILE),"$(FILE)")

test: device $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# After a change to an optimizer's keywords, or to a loss's.
stubs: $(VENV)/.test $(VENV)/.lint
	$(BIN)/python tests/stubs.py
	$(BIN)/ruff format --quiet clopt/_typed

# A working device if there is one, else PoCL from pip, else Intel's runtime from pip.
# If there is none even then, clopt says why, or what to install.
WORKS = PYOPENCL_CTX= $(BIN)/clopt devices >/dev/null 2>&1
device: $(VENV)/.core
	@if [ "$$(uname -sm)" = "Linux x86_64" ]; then \
		$(WORKS) || { \
			echo "No OpenCL device works here. Downloading PoCL (60 MB) into $(VENV)."; \
			$(BIN)/pip install --quiet "pyopencl[pocl]"; $(WORKS); } || { \
			echo "PoCL does not work here. Downloading Intel's CPU runtime (280 MB, and 850 MB installed)."; \
			$(BIN)/pip install --quiet --editable ".[cpu]"; }; \
	fi; $(BIN)/clopt devices >/dev/null

$(VENV)/.core: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.core
	@echo "Downloading what the tests need. With torch's CUDA libraries, that can be 3 GB."
	$(BIN)/pip install --quiet --editable ".[test]"
	@touch $@

$(VENV)/.lint: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[lint]"
	@touch $@
