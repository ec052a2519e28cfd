.PHONY: docs test-browser

docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Needs chromium and chromedriver on PATH: on Debian, the packages chromium and chromium-driver.
test-browser: docs .venv/.installed-browser
	$(BIN)/pytest tests/browser/check_site.py $(ARGS)

.venv/.installed-browser: .venv/.installed-dev
	$(BIN)/python -m pip install -e ".[browser]"
	touch $@
