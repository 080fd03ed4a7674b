# `make demo` and `make test` set everything up on a fresh machine. Any python3 can run the installer.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint benchmarks check-installs install pins

demo: $(INSTALLED)
	$(BIN)/tiwizi demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tiwizi
	$(BIN)/lint-imports

benchmarks: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ONLY)

check-installs: $(INSTALLED)
	$(BIN)/python -m scripts.check_installs $(ONLY)

install: $(INSTALLED)

pins: $(INSTALLED)
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.12 --upgrade \
		--no-annotate --custom-compile-command "make pins" --quiet --output-file constraints.txt

# Inside the checkout, pyenv's python3 fails unless it already has the version in .python-version.
$(INSTALLED): pyproject.toml constraints.txt .python-version
	cd / && $(PYTHON) "$(CURDIR)/scripts/install.py"
	touch $@
