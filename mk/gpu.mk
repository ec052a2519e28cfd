.PHONY: gpu-check gpu-rehearsal test-dgl-cuda

# gpu-check installs nothing: it takes .venv if `make test` has made one, and otherwise $(PYTHON).
GPU_PYTHON ?= $(if $(wildcard .venv/.installed-dev),$(BIN)/python,$(PYTHON))
DGL_ENV ?= .venv-dgl-cuda

gpu-check:
	$(GPU_PYTHON) scripts/gpu_check.py $(ARGS)

gpu-rehearsal: .venv/.installed-dev
	$(BIN)/python scripts/gpu_check.py --device cpu $(ARGS)

# tests/interop needs the extras, which this environment leaves out.
test-dgl-cuda: $(DGL_ENV)/.installed
	$(DGL_ENV)/bin/python -m pytest -n 2 --ignore tests/interop $(ARGS)

$(DGL_ENV)/bin/graphattn:
	scripts/install_dgl_cuda.sh $(DGL_ENV)

$(DGL_ENV)/.installed: | $(DGL_ENV)/bin/graphattn
	$(DGL_ENV)/bin/python -m pip install pytest pytest-xdist markdown
	touch $@
