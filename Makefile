PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all test-rest test-models test-amd test-opencl test-webgpu test-torch test-windows test-windows-sample test-aarch64 test-aarch64-sample lint fuzz bench bench-zoo bench-export bench-peers bench-torch gpu-check clean

demo: $(VENV)/has-weftgrad
	$(BIN)/weftgrad demo

# Many tests start a process, which would compile the source each time if Python may not cache it.
test: $(VENV)/has-test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q --tier quick

test-all: test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -q --tier slow

# The cases that `make test-all` leaves out of long lists.
test-rest: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal -q --tier rest

# It downloads about 1 GB of models from Hugging Face.
test-models: $(VENV)/has-test-models
	$(BIN)/pytest -q tests/real_models/*.py

# All that `make test-all` only samples: every kernel of the corpus, and the device suite on the lifter.
test-amd: $(VENV)/has-test
	AMD_CORPUS=all FUZZ_PROGRAMS=100 $(BIN)/pytest -n auto -q tests/backends/amd
	for architecture in gfx1100 gfx1201 gfx942; do \
		TEST_DEVICE=AMD AMD_LIFT=$$architecture $(BIN)/pytest -n auto -q tests/devices || exit 1; done

test-opencl: $(VENV)/has-test
	for setting in CL_THREADS=0 CL_THREADS=1 IMAGE=1; do \
		env TEST_DEVICE=CL $$setting $(BIN)/pytest -n auto -q tests/devices || exit 1; done
	DEV=CL $(BIN)/weftgrad demo

test-webgpu: $(VENV)/has-test
	TEST_DEVICE=WEBGPU $(BIN)/pytest -n auto -q tests/devices
	DEV=WEBGPU $(BIN)/weftgrad demo

# Every sample of torch's database of operators, through torch.compile.
test-torch: $(VENV)/has-test
	$(BIN)/python tools/check_torch_operators.py

# Python for Windows, under Wine: the demo, and every test that needs no torch. See docs/systems.md.
test-windows: | $(BIN)/python
	$(BIN)/python tools/under_wine.py

test-windows-sample: | $(BIN)/python
	$(BIN)/python tools/under_wine.py --sample

# The CPU's tests with Python for AArch64, under QEMU. See docs/cpu.md.
test-aarch64: | $(BIN)/python
	$(BIN)/python tools/check_aarch64.py

test-aarch64-sample: | $(BIN)/python
	$(BIN)/python tools/check_aarch64.py --sample

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/has-test
	FUZZ_PROGRAMS=5000 FUZZ_WIDTHS=all $(BIN)/pytest -n auto -q tests/fuzz \
		tests/codegen/templates/test_narrow_products.py

# Each half takes about a quarter of an hour, on a machine that does nothing else.
bench: bench-zoo bench-peers

# OpenVINO comes without its dependencies, which include telemetry.
ZOO = $(BIN)/python benchmarks/zoo/run.py --engines weftgrad-onnx onnxruntime openvino
bench-zoo: $(VENV)/has-bench
	$(BIN)/python -m pip install -q --no-deps openvino==2026.5.1
	$(ZOO)
	$(ZOO) --dtype int8 --only resnet50 mobilenetv3 efficientnet bert gpt2 t5

bench-export: $(VENV)/has-bench
	$(BIN)/python benchmarks/zoo/exported.py

# Inductor needs g++, and most of the 40 minutes that this takes. Dynamo does not trace an LSTM.
TORCH_ZOO = $(BIN)/python benchmarks/zoo/run.py --engines weftgrad-torch inductor torch traced --skip lstm
bench-torch: $(VENV)/has-bench
	$(TORCH_ZOO)
	$(TORCH_ZOO) --train

# torch-compile needs g++, and tinygrad needs clang. Try ARGS='--only matmul resnet'.
bench-peers: $(VENV)/has-bench
	mkdir -p build
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/peers/run.py --only gpt_train --turns 1 --sizes '{"gpt_train": [40, 128, 256, 4, 4096]}'
	$(BIN)/python benchmarks/peers/run.py --json build/peers.json \
		--libs weftgrad torch torch-compile torch-tuned jax tinygrad $(ARGS)
	$(BIN)/python benchmarks/peers/chart.py build/peers.json build/speed.svg

# For a machine with a GPU and perhaps no network, so it uses the Python that is there as it is.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

clean:
	rm -rf $(VENV) build dist src/*.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "weftgrad needs Python 3.11 or later: try make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

$(VENV)/has-weftgrad: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/has-%: $(VENV)/has-weftgrad
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
