# Each target makes the virtual environment and installs what it needs there.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
DEVICE ?= cpu
PREFIX ?= $(abspath build/prefix)
BUILD_TYPE ?= Release
SECONDS ?= 3600
WORKLOADS ?= bert gpt2_prefill resnet50 flux gpt2_generate sage_train qlora_train nf4_generate
WHOLE_JOBS ?= chat chat_static chat_batch chat_experts prefill decode_image pretrain lora classify

# Only CI sets this, so that neither a newer compiler's warnings nor a missing program stops a user's tests.
STRICT ?= OFF
export FATWOOD_TEST_STRICT := $(STRICT)

# The last release, whose manual must keep working.
RELEASE ?= 30ac677

# The oldest transformers whose decoding loop is tested.
OLDER_TRANSFORMERS ?= 5.17.0

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# Packages are installed without bytecode, so that only what is imported gets compiled. If Python may not keep
# that, as in many containers, each process that a test starts compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

OTHER = $(if $(filter aarch64,$(shell uname -m)),x86_64,aarch64)
OTHER_CPU = $(if $(filter aarch64,$(OTHER)),neoverse-n1,max)

ON_CPU = $(filter cpu,$(DEVICE))

C_SOURCES = $(shell find src tools tests/c -name '*.c' ! -path '*/windows/*' ! -name windows.c ! -name macos.c)
C_FILES = $(shell find include src tools tests bench examples -name '*.[ch]' -o -name '*.cu')
TEST_TOOL = PYTHONPATH=tests:bench $(BIN)/python -m

# The C tests find NVRTC and cuBLASLt among the libraries that came with PyTorch.
CTEST = LD_LIBRARY_PATH="$$(printf '%s:' $(abspath $(VENV))/lib/*/site-packages/nvidia/*/lib)$$LD_LIBRARY_PATH" \
    $(BIN)/ctest --parallel $(JOBS) --output-on-failure --no-tests=error --test-dir

.PHONY: demo test test-sanitized test-emulated test-cuda-kernels lint format docs bench bench-edges bench-standalone bench-scaling bench-overhead frozen wheel clean
.PHONY: sweep-graphs sweep-math sweep-operators sweep-models fuzz fuzz-compiled fuzz-python fuzz-readers library example-c matrix
.PHONY: test-older-transformers bench-attention bench-decoding bench-pipelines bench-warmup bench-matmul bench-standalone-cuda
.PHONY: test-bochs bench-microkernels bench-turns bench-llama-cpp test-released-manual sweep-verified sweep-modules sweep-zoo sweep-cuda fuzz-gradients

demo: install-demo
	$(BIN)/python examples/demo.py

test: export FATWOOD_TEST_SKIPS = $(abspath build/skipped.txt)
# The workers share the cores, so a thread that spins while it waits only holds up the others.
test: export OMP_WAIT_POLICY = passive
test: install-test
	rm -f $(FATWOOD_TEST_SKIPS)
	$(CTEST) build/release
	$(BIN)/python -m pytest --numprocesses=$(JOBS) --maxprocesses=4 --dist=loadfile

test-released-manual: install-test
	$(BIN)/python -m pytest tests/test_manual.py --manual $(RELEASE) -k test_code

# The plugins that are installed belong with the newer packages.
test-older-transformers: install-test
	$(BIN)/pip install --quiet --no-compile --upgrade --target build/transformers transformers==$(OLDER_TRANSFORMERS)
	PYTHONPATH=build/transformers PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest tests/test_generation.py \
	    -k "each_architecture or static_cache"

test-sanitized: $(VENV)/build-tools
	$(BIN)/cmake -B build/sanitized -G Ninja -DCMAKE_C_FLAGS="-O1 -g1" -DFATWOOD_SANITIZE=ON \
	    -DFATWOOD_TESTS=ON -DFATWOOD_EXTENSION=OFF
	$(BIN)/cmake --build build/sanitized --parallel $(JOBS)
	$(CTEST) build/sanitized

test-cuda-kernels: install-test
	$(TEST_TOOL) cuda_kernels --quick --programs 200

# The C tests for the other architecture. They need its GCC, and qemu-user.
test-emulated: $(VENV)/build-tools
	$(BIN)/cmake -B build/emulated -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_C_COMPILER=$(OTHER)-linux-gnu-gcc \
	    -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-$(OTHER);-cpu;$(OTHER_CPU);-L;/usr/$(OTHER)-linux-gnu" \
	    -DCMAKE_C_FLAGS=-O1 -DFATWOOD_TESTS=ON -DFATWOOD_EXTENSION=OFF -DFATWOOD_STRICT=$(STRICT)
	$(BIN)/cmake --build build/emulated --parallel $(JOBS)
	$(CTEST) build/emulated --exclude-regex 'sizes|x64|arm64'

# The micro-kernels that this processor may lack. It needs Bochs 3.0: see docs/testing.md.
test-bochs: install-test
	for test in microkernels format_loops bfloat16 cpu_loops; do tests/bochs/run build/release test_$$test || exit; done
	BOCHS_PERMITS_AMX=0 tests/bochs/run build/release test_bfloat16 a_plan

lint: install-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(C_FILES)
	@echo clang-tidy && echo $(C_SOURCES) | xargs -P $(JOBS) -n 8 $(BIN)/clang-tidy --quiet -p build/release

format: install-lint
	$(BIN)/ruff format
	@echo clang-format && $(BIN)/clang-format -i $(C_FILES)

bench: install-bench
	rm -f build/rows.json
	$(BIN)/python bench/race.py --device $(DEVICE) --json build/rows.json $(WORKLOADS)
	$(BIN)/python bench/report.py build/rows.json --chart docs/speed-$(DEVICE).png

bench-turns: install-bench build/limits
	rm -f build/turns.json
	$(BIN)/python bench/turns.py --json build/turns.json bert gpt2_prefill flux resnet50 gpt2_generate qlora_train
	$(BIN)/python bench/turns.py --json build/turns.json --suite jobs pretrain lora classify decode_image
	$(BIN)/python bench/report.py build/turns.json

build/limits: bench/limits.c
	$(CC) -O2 -march=native -ffp-contract=fast -fopenmp -o $@ $<

bench-standalone: install-onnx
	$(BIN)/python bench/standalone.py

bench-attention: install-bench
	$(BIN)/python bench/attention.py

bench-matmul: install-bench
	$(BIN)/python bench/matmul.py

bench-microkernels: install-test
	$(BIN)/cmake --build build/release --target bench_microkernels
	build/release/bench_microkernels

bench-formats: install-bench
	$(BIN)/python bench/formats.py --device $(DEVICE)

bench-standalone-cuda: install-bench
	$(BIN)/python bench/standalone_cuda.py

bench-pipelines: install-bench
	$(BIN)/python bench/pipelines.py

bench-decoding: install-bench
	$(BIN)/python bench/decoding.py

bench-llama-cpp: install-gguf build/limits
	$(BIN)/python bench/llama_cpp.py --limits build/limits

bench-warmup: install-bench
	$(BIN)/python bench/warmup.py

bench-cliffs: install-test
	$(BIN)/python bench/cliffs.py

bench-edges: install-bench
	$(BIN)/python bench/edges.py

bench-scaling: install-bench
	$(BIN)/python bench/scaling.py

bench-overhead: install-bench
	$(BIN)/python bench/overhead.py

docs: install-test
	$(TEST_TOOL) operators_page > docs/operators.md
	$(TEST_TOOL) walkthrough update

frozen: install-frozen
	for tool in pyinstaller standalone onefile; do examples/frozen/build.sh $$tool build/frozen || exit; done

wheel: $(VENV)/build-tools
	$(BIN)/pip wheel --no-deps --no-build-isolation --wheel-dir dist . -C build-dir=build/wheel

matrix: wheel
	$(BIN)/python tests/matrix.py dist/fatwood-*.whl $(ROWS)

# The long sweeps, of which `make test` runs a slice.

sweep-graphs: install-test
	FATWOOD_TEST_EFFORT=100 $(CTEST) build/release --tests-regex random

sweep-math: install-test
	FATWOOD_TEST_EFFORT=1009 build/release/test_math

sweep-operators: install-test
	$(TEST_TOOL) operators --device $(DEVICE) --jobs $(JOBS) --gradients
	for dtype in float32 bfloat16 int64 bool; do \
	    $(TEST_TOOL) operators --device $(DEVICE) --jobs $(JOBS) --dtype $$dtype || exit; done

sweep-modules: install-test
	$(TEST_TOOL) modules --device $(DEVICE) --jobs $(JOBS)

sweep-cuda: install-test
	$(TEST_TOOL) cuda_kernels

sweep-models: install-test
	$(BIN)/python -m pytest -m sweep

# It keeps its results, and so goes on where it has stopped. Delete the file to start again.
sweep-zoo: install-test
	$(TEST_TOOL) zoo --device $(DEVICE) --jobs $(JOBS) --results build/zoo-$(DEVICE).jsonl \
	    $(if $(ON_CPU),--page docs/models.md)

sweep-verified: install-test
	$(BIN)/python -m pytest --verify -m "sweep or not sweep" tests/test_architectures.py tests/test_manual.py
	$(BIN)/python bench/race.py --device $(DEVICE) --engines eager,fatwood.compile-verify --seconds 0 $(WORKLOADS)
	$(BIN)/python bench/race.py --device $(DEVICE) --engines eager,fatwood.compile-verify --seconds 0 --suite jobs $(WHOLE_JOBS)

fuzz: install-test
	$(TEST_TOOL) fuzz --device $(DEVICE) --jobs $(JOBS) --count 100000
	$(TEST_TOOL) fuzz --device $(DEVICE) --jobs $(JOBS) --count 30000 --engine frozen

fuzz-gradients: install-test
	$(TEST_TOOL) gradients --count 1000

fuzz-compiled: install-test
	for engine in compile capture; do \
	    $(TEST_TOOL) fuzz --device $(DEVICE) --jobs $(JOBS) --count 2000 --engine $$engine || exit; done

fuzz-python: install-test
	$(TEST_TOOL) fuzz_python --jobs $(JOBS) --count 20000

# libFuzzer on the readers of files. It needs Clang.
fuzz-readers: install-test
	$(BIN)/cmake -B build/fuzzed -G Ninja -DCMAKE_C_COMPILER=clang -DCMAKE_C_FLAGS="-O1 -g" -DFATWOOD_SANITIZE=ON \
	    -DFATWOOD_FUZZ=ON -DFATWOOD_EXTENSION=OFF
	$(BIN)/cmake --build build/fuzzed --parallel $(JOBS) --target fuzz_model fuzz_graph fuzz_npy
	$(BIN)/python tests/fuzzers/seeds.py build/corpus
	for name in model graph npy; do build/fuzzed/fuzz_$$name build/corpus/$$name -max_total_time=$(SECONDS) \
	    -max_len=8192 -dict=tests/fuzzers/words -timeout=20 -artifact_prefix=build/corpus/ || exit; done

library: $(VENV)/build-tools
	$(BIN)/cmake -B build/library -G Ninja -DCMAKE_BUILD_TYPE=$(BUILD_TYPE) -DFATWOOD_LIBRARY=ON -DFATWOOD_EXTENSION=OFF
	$(BIN)/cmake --build build/library --parallel $(JOBS)
	$(BIN)/cmake --install build/library --prefix $(PREFIX) --strip

example-c: install-demo library
	$(CC) -O2 -o build/generate examples/c/generate.c -I$(PREFIX)/include $(PREFIX)/lib*/libfatwood.a -lm -ldl -lpthread
	tokens=$$($(BIN)/python examples/c/export.py build/gpt2) && \
	    build/generate build/gpt2/model.fw build/gpt2/vocabulary $(DEVICE) 64 $$tokens

include platforms.mk

clean:
	rm -rf build dist

# Installs Fatwood with one of its extras. The build folder is kept, and holds the C tests too.
install-%: $(VENV)/build-tools
	$(BIN)/pip install --quiet --no-compile --no-build-isolation ".[$*]" -C build-dir=build/release \
	    -C cmake.define.FATWOOD_TESTS=$(if $(filter test lint,$*),ON,OFF) -C cmake.define.FATWOOD_STRICT=$(STRICT)

$(VENV)/build-tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=23.1" "setuptools>=70.1" cmake ninja scikit-build-core
	touch $@
