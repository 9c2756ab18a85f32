PYTHON ?= python3
# Where `make gpu` and `make bench` write.
RESULTS ?= results
SOURCES := setup.py pyproject.toml $(shell find csrc -type f)
NVCC_WHEELS := $(foreach part,cuda-nvcc cuda-crt cuda-cccl cuda-runtime nvvm,'nvidia-$(part)==13.0.*')
# Without a toolkit, NVIDIA's wheels supply nvcc.
NVCC := $(or $(CUDACXX),$(CUDA_HOME),$(CUDA_PATH),$(shell command -v nvcc || command -v /usr/local/cuda/bin/nvcc))
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
PYTEST := OMP_NUM_THREADS=1 $$VENV/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
# The tests whose result can depend on the version of torch, Triton, diffusers or Python.
VERSION_DEPENDENT := --primary-backends -m '(not toolchain and not hub and not slow) or triton'
NATIVE_FILES := $(shell find csrc tests/native -type f ! -name CMakeLists.txt)
UV := .venv-tools/bin/uv
NEWEST_PYTHON := 3.15
# With micromamba, conda-forge supplies that Python and ccache. Without it, uv finds or downloads the Python.
CONDA_PACKAGES := $(if $(shell command -v micromamba),.venv-conda/installed)
CCACHE := $(firstword $(abspath $(wildcard .venv-conda/bin/ccache)) $(shell command -v ccache))
# The CPU kernels don't depend on Python, so all environments and packaging tests share one compilation.
export CMAKE_CXX_COMPILER_LAUNCHER := $(or $(CMAKE_CXX_COMPILER_LAUNCHER),$(CCACHE))
export CMAKE_CUDA_COMPILER_LAUNCHER := $(or $(CMAKE_CUDA_COMPILER_LAUNCHER),$(CCACHE))
# Hash whole source files: the preprocessor's output would omit the code for all GPU architectures but one.
export CCACHE_DEPEND := 1

.PHONY: demo quick test environments lint format docs test-current test-oldest test-newest bench gpu wheel

demo: .venv/demo
	.venv/bin/ddpm-fast sample google/ddpm-cifar10-32

# For everyday work: every op on this CPU's best kernels, and on the GPU if there is one.
quick: .venv/test
	VENV=.venv; $(PYTEST) -x --quick

# Two jobs, so that one's single-threaded phases leave no core idle.
test: environments
	$(MAKE) -j2 --output-sync=target --keep-going test-current lint docs test-oldest test-newest

# Downloads overlap the build. The second make sees the ccache that the first installed.
environments:
	$(MAKE) -j $(CONDA_PACKAGES) $(UV) .venv/torch
	$(MAKE) -j .venv/test .venv-oldest/test .venv-newest/test

lint: .venv/test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE_FILES)
	.venv/bin/mypy

format: .venv/test
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .
	@.venv/bin/clang-format -i $(NATIVE_FILES)

# An annotation that pdoc can't resolve in a public namespace is shown as written.
docs: .venv/test
	PYTHONWARNINGS='ignore:Error parsing type annotation,ignore:Cannot determine where' \
		.venv/bin/pdoc --no-show-source --docformat google --output-directory build/docs ddpm_fast

test-current: .venv/test
	VENV=.venv; PATH="$(CURDIR)/.venv/bin:$$PATH" $(PYTEST) --durations 20

test-oldest: .venv-oldest/test
	VENV=.venv-oldest; $(PYTEST) $(VERSION_DEPENDENT)

# test-current compiles for every GPU with the newest Triton. One target is enough to test Triton on this Python.
test-newest: .venv-newest/test
	VENV=.venv-newest; $(PYTEST) $(VERSION_DEPENDENT) -k 'not (triton and (sm_75 or sm_120 or gfx942))'

bench: .venv/test
	mkdir -p $(RESULTS)
	.venv/bin/python -m pytest -q benchmarks --benchmark-quiet --benchmark-json $(RESULTS)/benchmarks.json
	.venv/bin/python -m benchmarks.report $(RESULTS)/benchmarks.json -o docs/results.md

gpu:
	PYTHON=$(PYTHON) bash scripts/gpu.sh $(RESULTS) $(STAGES)

wheel:
	@test -n "$(ARCH)" || { echo 'name the GPUs, as in: make wheel ARCH="8.0;9.0+PTX"'; exit 2; }
	TORCH_CUDA_ARCH_LIST="$(ARCH)" $(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

# PyPI's torch is the CUDA build. With a GPU, === keeps pip from taking a +cpu build that it finds elsewhere.
.venv/torch:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q 'torch$(if $(GPU),===,==)2.13.0' $(if $(GPU),$(if $(NVCC),,$(NVCC_WHEELS)))
	touch $@

# The build finds nvcc, and compiles the CUDA module for the GPUs present.
CUDA_VARIABLES := $(if $(GPU),$(if $(NVCC),,CUDA_HOME="$$(echo "$$PWD"/.venv/lib/python*/site-packages/nvidia/cu13)"))
TEST_NVCC_WHEELS := $(if $(shell command -v nvcc),,$(NVCC_WHEELS))

.venv/demo: .venv/torch $(SOURCES)
	$(CUDA_VARIABLES) .venv/bin/pip install -q -e '.[diffusers]'
	touch $@

.venv/test: .venv/torch $(SOURCES) | $(UV)
	$(CUDA_VARIABLES) $(UV) pip install -q -p .venv --reinstall-package ddpm-fast -e '.[dev]' $(TEST_NVCC_WHEELS)
	touch $@ .venv/demo

$(UV):
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install -q uv

.venv-conda/installed:
	micromamba create -q -y -p $(CURDIR)/.venv-conda -c conda-forge python=$(NEWEST_PYTHON) ccache
	touch $@

.venv-oldest/dependencies: pyproject.toml .ci/requirements-oldest.txt | $(UV)
	$(PYTHON) -m venv --clear --without-pip .venv-oldest
	$(UV) pip install -q -p .venv-oldest -r pyproject.toml --extra test -r .ci/requirements-oldest.txt $(TEST_NVCC_WHEELS)
	touch $@

# It has the same Python as .venv, so it imports that build.
.venv-oldest/test: .venv-oldest/dependencies .venv/test
	echo "$(CURDIR)" >"$$(echo .venv-oldest/lib/python*/site-packages)/ddpm_fast.pth"
	touch $@

.venv-newest/dependencies: pyproject.toml .ci/requirements-newest.txt | $(UV) $(CONDA_PACKAGES)
	$(UV) venv -q --clear -p $(if $(CONDA_PACKAGES),.venv-conda/bin/python,$(NEWEST_PYTHON)) .venv-newest
	$(UV) pip install -q -p .venv-newest -r pyproject.toml --extra test -r .ci/requirements-newest.txt
	touch $@

# After .venv's build, which fills the compiler cache.
.venv-newest/test: .venv-newest/dependencies .venv/test
	$(CUDA_VARIABLES) $(UV) pip install -q -p .venv-newest --no-deps --reinstall-package ddpm-fast -e .
	touch $@
