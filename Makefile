BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt --editable

.PHONY: demo test lint pins

demo: .venv/installed
	$(BIN)/hrn demo

test: .venv/installed-dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Move every library to its latest release.
pins: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --universal --all-extras --upgrade --no-annotate \
		--custom-compile-command "make pins" --output-file constraints.txt

.venv/installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) ".[dev]"
	touch $@

# uv finds the Python that .python-version names, or fetches it.
.venv/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --allow-existing .venv

# Outside the checkout, pyenv does not insist on that version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv
