.PHONY: test-lowest

# The lowest torch has no fused back ends, so those need a second environment:
#     make test-lowest LOWEST_ENV=.venv-lowest-fused PINS="torch==2.4.0 torchvision==0.19.0"
# The extra `transformers` is left out, as it needs a newer torch.
LOWEST_ENV ?= .venv-lowest
PINS ?=

test-lowest: $(LOWEST_ENV)/.installed
	$(LOWEST_ENV)/bin/python -m pytest -n 2 $(ARGS)

$(LOWEST_ENV)/.installed: pyproject.toml scripts/lowest_versions.py
	$(PYTHON) -m venv $(LOWEST_ENV)
	$(LOWEST_ENV)/bin/python scripts/lowest_versions.py $(PINS) > $(LOWEST_ENV)/lowest.txt
	$(LOWEST_ENV)/bin/python -m pip install --no-compile --constraint $(LOWEST_ENV)/lowest.txt \
		--editable ".[timm,onnx,tensorboard]" pytest pytest-xdist markdown
	touch $@
