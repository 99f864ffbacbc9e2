# Every target sets up what it needs. `make test TORCH=2.14.1` uses another release.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

KERNEL_SOURCES := $(wildcard $(addprefix batchrules/native/cpp/,*.cpp *.h plumbing/*))
# Their tests run a second time, on the Python rules.
OPS_WITH_KERNELS := cdist or pdist or distance or grid_sample or bincount or histc or quantile \
	or gru or lstm or rnn or affine_grid or unfold or scatter_reduce or extreme or mish \
	or convolution or avg_pool or clone or for_cpu or masked_s or nonzero or searchsorted \
	or histogram or layer_norm or upsample or prelu
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-wrapv

.PHONY: demo test test-all sanitize coverage lint benchmark benchmark-peers check-install

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n auto --dist worksteal -q
	BATCHRULES_NATIVE=0 $(BIN)/python -m pytest -n auto --dist worksteal -q \
		--ignore tests/native -k "$(OPS_WITH_KERNELS)"

# The kernels' property tests on a build with AddressSanitizer and UBSan. Needs GCC.
sanitize: $(VENV)/.tools
	BATCHRULES_NATIVE_FLAGS="-O0 -g1 $(SANITIZERS)" \
		$(BIN)/python setup.py -q build_ext -b build/sanitize -t build/sanitize/objects
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 BATCHRULES_NATIVE_DIR=build/sanitize/batchrules/native/cpp \
		$(BIN)/python -m pytest -q --capture=sys tests/native/test_*_kernels.py tests/native/test_ops.py

test-all: export BATCHRULES_ALL_SAMPLES = 1
test-all: test

coverage: $(VENV)/.tools
	$(BIN)/python -m tools.coverage --samples 4 --write

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.tools
	$(BIN)/python -m tools.benchmark $(ARGS)

benchmark-peers: $(VENV)/.tools
	$(BIN)/pip install -q -r requirements-peers.txt
	$(BIN)/python -m tools.benchmark --peers $(ARGS)

# Installs what is committed, so it needs none of the environments above.
check-install:
	$(PYTHON) -m tools.check_install --torch $(TORCH)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) numpy
	touch $@

$(VENV)/.package: $(VENV)/.torch pyproject.toml setup.py batchrules/native/recipe.py $(KERNEL_SOURCES)
	$(BIN)/pip install -q --no-deps -e .
	touch $@

$(VENV)/.tools: $(VENV)/.package requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
