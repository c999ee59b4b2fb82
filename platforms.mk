# The other systems, built and tested from Linux on x86-64: see docs/platforms.md.

.PHONY: wheel-windows wheel-macos test-windows test-windows-c test-aarch64 windows-packages

ZIGLANG ?= 0.17.1
OTHER_PYTHON ?= 3.12
WINDOWS_PACKAGES ?= torch numpy==2.2.1 pip pytest expecttest xxhash transformers diffusers peft timm torch-geometric bitsandbytes \
    pyinstaller nvidia-cuda-nvrtc nvidia-cublas nvidia-cuda-runtime nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 \
    nvidia-cuda-runtime-cu12

export ZIG_GLOBAL_CACHE_DIR = $(abspath build/zig)
export ZIG_LOCAL_CACHE_DIR = $(abspath build/zig)

$(VENV)/cross-tools: $(VENV)/build-tools
	$(BIN)/pip install --quiet --no-compile ziglang==$(ZIGLANG) uv
	touch $@

# Another system's Python, for its headers and to run the tests.
build/%/python/conda-meta:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge --platform $* python=$(OTHER_PYTHON)

# $(call cross_wheel, conda's name for the system, the wheel's)
cross_wheel = _PYTHON_HOST_PLATFORM=$(2) $(BIN)/pip wheel --no-deps --no-build-isolation --wheel-dir dist . \
    -C build-dir=build/$(1)/wheel -C cmake.define.FATWOOD_TARGET_PYTHON=$(abspath build/$(1)/python) \
    -C cmake.define.FATWOOD_STRICT=$(STRICT)
ZIG_FOR = -C cmake.toolchain-file=$(abspath cmake/zig.cmake) -C cmake.define.FATWOOD_TARGET
install_for = $(BIN)/uv pip install --quiet --system-certs --cache-dir build/uv --python-version $(OTHER_PYTHON) \
    --python-platform $(1) --target $(2)

wheel-windows: $(VENV)/cross-tools build/win-64/python/conda-meta
	$(call cross_wheel,win-64,win-amd64) $(ZIG_FOR)=x86_64-windows-gnu -C cmake.define.FATWOOD_LIBRARY=ON \
	    -C cmake.define.FATWOOD_TESTS=$(if $(filter test-windows,$(MAKECMDGOALS)),ON,OFF) \
	    -C cmake.define.CMAKE_CROSSCOMPILING_EMULATOR=wine

wheel-macos: $(VENV)/cross-tools build/osx-arm64/python/conda-meta
	$(call cross_wheel,osx-arm64,macosx-11.0-arm64) $(ZIG_FOR)=aarch64-macos.11.0

UNDER_WINE = tests/wine/run $(abspath build/win-64/wine)
WINDOWS_PYTHON = $(UNDER_WINE) wine build/win-64/python/python.exe
WINDOWS_SITE = build/win-64/python/Lib/site-packages

# The C tests alone, as CI runs them. MinGW's GCC comes with a C runtime, which Zig takes minutes to build.
# As under qemu, the size algebra is left out, since no system bears on it.
test-windows-c: $(VENV)/build-tools
	$(BIN)/cmake -B build/win-64/mingw -G Ninja -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc \
	    -DCMAKE_CROSSCOMPILING_EMULATOR=wine -DCMAKE_C_FLAGS=-O1 -DFATWOOD_TESTS=ON -DFATWOOD_EXTENSION=OFF \
	    -DFATWOOD_STRICT=$(STRICT)
	$(BIN)/cmake --build build/win-64/mingw --parallel $(JOBS)
	$(UNDER_WINE) env $(CTEST) build/win-64/mingw --exclude-regex sizes

# micromamba puts pip in `lib`, which Windows would take for `Lib`.
windows-packages: $(VENV)/cross-tools build/win-64/python/conda-meta
	rm -rf build/win-64/python/lib
	$(call install_for,windows,$(WINDOWS_SITE)) $(WINDOWS_PACKAGES)
	cp tests/wine/sitecustomize.py $(WINDOWS_SITE)
	$(BIN)/python -m ziglang cc -target x86_64-windows-gnu -O2 -g0 -shared -nostdlib -o build/win-64/python/bcryptprimitives.dll \
	    tests/wine/bcryptprimitives.c -lbcrypt

# It is downloaded outside Wine.
build/gpt2-weights/model.safetensors: $(VENV)/cross-tools
	$(BIN)/uv tool run --system-certs --cache-dir build/uv --from huggingface_hub hf download openai-community/gpt2 \
	    --local-dir $(@D) config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors

# Each of these is a file of tests, or a part of one.
WINDOWS_TESTS ?= tests/test_cases.py tests/test_sweeps.py::test_random_programs_match_eager tests/test_architectures.py \
    tests/test_export.py tests/test_windows.py

# Without their drive, these folders would be lost to a program that works on C:.
test-windows: export WINEPATH = Z:$(abspath build/win-64/python/Scripts);Z:$(abspath build/win-64/python/Library/bin)
test-windows: export FATWOOD_TEST_GPT2 = build/gpt2-weights
test-windows: wheel-windows windows-packages build/gpt2-weights/model.safetensors
	$(UNDER_WINE) env $(CTEST) build/win-64/wheel
	$(WINDOWS_PYTHON) -m pip install --quiet --no-index --no-deps --force-reinstall --find-links dist fatwood
	$(WINDOWS_PYTHON) -m pytest $(WINDOWS_TESTS)

# From 2.11, PyTorch's wheel for AArch64 needs gigabytes of CUDA's libraries.
AARCH64_PACKAGES ?= torch==2.10.0 numpy pytest
AARCH64_TESTS ?= tests/test_cases.py

test-aarch64: $(VENV)/cross-tools build/linux-aarch64/python/conda-meta
	$(call cross_wheel,linux-aarch64,linux-aarch64) -C cmake.define.CMAKE_SYSTEM_NAME=Linux \
	    -C cmake.define.CMAKE_C_COMPILER=aarch64-linux-gnu-gcc
	$(call install_for,aarch64-manylinux_2_28,build/linux-aarch64/python/lib/python$(OTHER_PYTHON)/site-packages) \
	    --reinstall-package fatwood dist/fatwood-*-linux_aarch64.whl $(AARCH64_PACKAGES)
	env -u PYTHONDONTWRITEBYTECODE -u PYTHONPATH qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
	    build/linux-aarch64/python/bin/python -m pytest $(AARCH64_TESTS)
