PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint device

# make demo FILE=book.txt
demo: device
	$(BIN)/python docs/examples/train_text.py $(if $(FILE),"$(FILE)")

test: $(VENV)/.test device
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A working device if there is one, else pip's PoCL. If that fails too, clopt says what to install.
device: $(VENV)/.core
	@$(BIN)/clopt devices >/dev/null 2>&1 || { \
		echo "No OpenCL device works here. Trying PoCL from pip."; \
		$(BIN)/pip install --quiet --editable ".[cpu]" >/dev/null 2>&1; \
		problem=$$($(BIN)/clopt devices 2>&1 >/dev/null) || { \
			echo "$$problem" | grep -m1 "^clopt:" || echo "$$problem"; exit 1; }; }

$(VENV)/.core: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
