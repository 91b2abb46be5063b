PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VENDORS := $(abspath $(VENV))/vendors
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: demo test vendors lint stubs device

# make demo FILE=book.txt
demo: device
	$(BIN)/python docs/examples/train_text.py $(if $(FILE),"$(FILE)")

test: device $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

# AMD's and Intel's routes, without their cards. ROCm from conda needs conda's C++ library.
vendors: device $(VENDORS)/.installed
	CLOPT_TEST_VENDORS=$(VENDORS) LD_PRELOAD=$(VENDORS)/rocm/lib/libstdc++.so.6 \
		$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal tests/vendors $(ARGS)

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
WORKS = PYOPENCL_CTX= $(BIN)/clopt devices 2>/dev/null | grep -q "(default)"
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

# Triton's wheel is for the headers of HIP and CUDA, and for NVIDIA's assembler.
DEBIAN := clang-15 g++ intel-opencl-icd libclc-15
$(VENDORS)/.installed: $(VENV)/.test
	@[ -n "$(CONDA)" ] || { echo "make vendors needs micromamba, mamba or conda."; exit 1; }
	@echo "Downloading AMD's and Intel's compilers and runtimes, which take 2 GB."
	dpkg -s $(DEBIAN) >/dev/null 2>&1 || $$([ "$$(id -u)" = 0 ] || echo sudo) sh -c \
		"apt-get update -qq && apt-get install -y -qq $(DEBIAN)"
	rm -rf $(VENDORS)
	$(CONDA) create --quiet --yes --prefix $(VENDORS)/rocm --override-channels --channel conda-forge \
		rocm-comgr=6.3.3 hip-runtime-amd=6.3.3
	$(BIN)/pip install --quiet --editable ".[vendors]"
	$(BIN)/pip install --quiet --ignore-installed --prefix $(VENDORS)/sycl dpctl==0.22.1 "intel-opencl-rt==2026.*"
	$(BIN)/pip install --quiet --no-deps --target $(VENDORS) triton==3.9.0
	@touch $@
