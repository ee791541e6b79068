# Each target makes the environment that it needs, under .venvs/ or .tox/.

PYTHON ?= python3
TOX := .venvs/tox/bin/tox
SPACE := $(subst ,, )
# pyenv hides the Pythons that are not selected, both from tox and from `PYTHON=python3.13`. The selected one stays first.
PYENV_FOLDERS := $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[123]*/bin)
ifneq ($(PYENV_FOLDERS),)
export PATH := $(PATH):$(subst $(SPACE),:,$(PYENV_FOLDERS))
export PYENV_VERSION := $(subst $(SPACE),:,$(strip $(shell pyenv version-name 2>/dev/null) $(notdir $(PYENV_FOLDERS:/bin=))))
endif
# Named after the Python, so that asking for another one makes the environment anew.
DEMO_READY := .venvs/demo/ready-$(subst /,-,$(PYTHON))
# The GPU targets install nothing: they use the Torch and Triton that $(PYTHON) has.
SOURCES := $(subst $(SPACE),:,$(wildcard $(CURDIR)/packages/*/src))
ON_GPU := PYTHONPATH=$(CURDIR)/.venvs/gpu:$(SOURCES) $(PYTHON)
# The most telling come first, since time on a GPU may end at any moment.
GPU_TESTS := $(addprefix tests/torch_cuda/test_,$(addsuffix .py,models cuda graphs triton precision devices)) \
	tests/onnx/test_edge_cases.py tests/torch_cuda/test_conformance.py

.PHONY: demo test test-all bench check-gpu test-gpu bench-gpu clean

demo: $(DEMO_READY)
	.venvs/demo/bin/python examples/demo.py

test: $(TOX)
	$(TOX) run-parallel --parallel 2 --parallel-no-spinner $(ARGS)

test-all: test
	$(TOX) run-parallel --parallel 2 --parallel-no-spinner -e 'py{311,313}-{core,cpu},py{311,312,313}-graphkernel'
	$(TOX) run -e slow,optimum

bench: $(TOX)
	$(TOX) run -e bench -- $(ARGS)

check-gpu: .venvs/gpu/ready
	$(ON_GPU) -m benchmarks.gpu_check $(ARGS)

test-gpu: .venvs/gpu/ready
	$(ON_GPU) -m pytest -m gpu $(GPU_TESTS) $(filter-out $(GPU_TESTS),$(wildcard tests/torch_cuda/test_*.py)) $(ARGS)

bench-gpu: .venvs/gpu/ready
	$(ON_GPU) -m benchmarks gpu $(ARGS)

clean:
	rm -rf .venvs .tox

$(TOX):
	$(PYTHON) -m venv .venvs/tox
	.venvs/tox/bin/pip install --quiet 'tox>=4.23'

# The examples use the API of tokenizers before 1.0.
$(DEMO_READY): $(wildcard packages/*/pyproject.toml)
	$(PYTHON) -m venv --clear .venvs/demo
	.venvs/demo/bin/pip install --quiet -e 'packages/mindrt-core[hub]' -e packages/mindrt-cpu \
		-e packages/mindrt-graphkernel 'tokenizers<1'
	touch $@

.venvs/gpu/ready: $(wildcard packages/*/pyproject.toml) tools/register.py
	$(PYTHON) tools/register.py .venvs/gpu mindrt-core mindrt-graphkernel mindrt-torch-cuda
	touch $@
