.PHONY: test-triton-lowest test-natten

# Each of these packages goes into a folder of its own, so that no other test sees it.
LOWEST_TRITON := .venv/apart/triton-3.6.0
NATTEN := .venv/apart/natten-0.21.7

test-triton-lowest: $(LOWEST_TRITON)
	PYTHONPATH=$(abspath $<) $(BIN)/pytest tests/backends/test_triton_compiles.py $(ARGS)

test-natten: $(NATTEN)
	PYTHONPATH=$(abspath $<) $(BIN)/pytest tests/natten_api/check_real_natten.py $(ARGS)

# With no GPU in sight, NATTEN builds none of its kernels.
.venv/apart/%: | .venv/.installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pip install --no-deps --no-build-isolation \
		--target $@ $(subst -,==,$*)
