# `make run`, `make test` and `make lint` each set up all that they need, in .venv and build/.
# To use an environment that already has PyTorch and the tools instead: make run PYTHON=python3

PYTHON = $(CURDIR)/.venv/bin/python
ENVIRONMENT = $(if $(filter file,$(origin PYTHON)),.venv/installed)
INTERPRETER = $(shell command -v $(PYTHON))
BUILD = build
JOBS = $(shell nproc)

export PYTHONPATH := $(CURDIR)/python
TOOL = PATH="$(dir $(INTERPRETER)):$$PATH"
CONFIGURE = $(TOOL) cmake -B $(BUILD) -G Ninja --log-level WARNING \
	-DRAPT_PYTHON=ON -DPython_EXECUTABLE=$(INTERPRETER)

in_venv = $(if $(ENVIRONMENT),$(shell find $(CURDIR)/.venv/$(1) -name $(2) -print -quit))
OLDER_NVRTCS = $(if $(ENVIRONMENT),.venv/nvrtc-oldest/installed .venv/nvrtc-blackwell/installed)
# C++ programs do not look for NVRTC among Python's packages.
WITH_NVRTC = RAPT_NVRTC=$${RAPT_NVRTC:-$(call in_venv,lib,libnvrtc.so.13)}
CTEST = $(TOOL) $(WITH_NVRTC) \
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

SOURCES = $(shell find .ci examples include programs python src tests \
	-name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
DEBIAN_PACKAGES = libcli11-dev libgmock-dev libgtest-dev

.PHONY: run test lint wheel compare check-builds check-install check-sanitizers extension everything test-libraries

run: extension
	$(PYTHON) examples/train_gpt.py $(ARGS)

test: everything
	$(CTEST) --label-exclude builds
	$(PYTHON) -m pytest -q --numprocesses $(JOBS) $(ARGS)

# clang-tidy reads device code as the compile check writes it out: one variant of each kernel.
lint: everything
	$(TOOL) ruff check
	$(TOOL) ruff format --check
	$(TOOL) mypy
	@$(TOOL) clang-format --dry-run --Werror $(SOURCES)
	$(TOOL) run-clang-tidy.py -quiet -hide-progress -j $(JOBS) -p $(BUILD) \
		-extra-arg=-idirafter$(shell $(CXX) -print-file-name=include) \
		-extra-arg=-Wno-unknown-warning-option '^$(CURDIR)/(programs|python|src|tests)/'
	$(TOOL) clang-tidy --quiet examples/cpp/*.cpp -- -std=c++20 -Iinclude
	rm -rf $(BUILD)/kernels
	$(WITH_NVRTC) \
		$(BUILD)/tests/cpp/cuda/compile_check/compile_check --allow-spills --every 1000000 \
		--dump $(BUILD)/kernels
	$(TOOL) clang-tidy --quiet --config-file=.clang-tidy $(BUILD)/kernels/*.cu -- \
		-x c++ -std=c++20 --target=nvptx64 -D__CUDA_ARCH__=900 -Wno-assume -I$(CURDIR)/src \
		-include .ci/nvrtc_builtins.hpp

compare: $(ENVIRONMENT) test-libraries
	$(if $(BASE),,$(error Name the commit to compare with: make compare BASE=commit))
	$(TOOL) $(PYTHON) -m tools.compare $(BASE) $(NEW) --jobs $(JOBS) --folder $(BUILD)/compare $(ARGS)

wheel: $(ENVIRONMENT)
	$(TOOL) .ci/make-wheel $(INTERPRETER) dist

check-builds: everything
	$(CTEST) --label-regex builds

check-install: $(ENVIRONMENT)
	$(TOOL) .ci/check-install $(ARGS)

check-sanitizers: $(ENVIRONMENT)
	$(TOOL) .ci/check-sanitizers $(ARGS)

extension: $(ENVIRONMENT)
	$(CONFIGURE)
	$(TOOL) cmake --build $(BUILD) --target _core

everything: $(ENVIRONMENT) $(OLDER_NVRTCS) test-libraries
	$(CONFIGURE) -DRAPT_PROGRAMS=ON -DRAPT_TESTS=ON \
		-DRAPT_SECOND_NVRTC=$(call in_venv,nvrtc-oldest,libnvrtc.so.12) \
		-DRAPT_BLACKWELL_NVRTC=$(call in_venv,nvrtc-blackwell,libnvrtc.so.12)
	$(TOOL) cmake --build $(BUILD) --parallel $(JOBS)

test-libraries:
	@$(CXX) -std=c++20 -E -include gmock/gmock.h -include CLI/CLI.hpp -x c++ /dev/null >/dev/null 2>&1 || \
		(set -x; $(if $(filter 0,$(shell id -u)),,sudo) \
		sh -c 'apt-get update -q && apt-get install -qy $(DEBIAN_PACKAGES)')

.venv/installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet uv
	.venv/bin/uv pip install --compile-bytecode --python .venv --requirements pyproject.toml --group dev
	touch $@

# Kept out of site-packages, where PyTorch would load them in place of its own.
.venv/nvrtc-%/installed: .venv/installed
	.venv/bin/uv pip install --python .venv --target $(@D) --group nvrtc-$*
	touch $@
