# Each target does all the set-up that it needs, in .venv, .tools and client-vscode/node_modules.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# The release that PyTorch's own CUDA builds pin.
CUDA ?= cuda-toolkit==13.0.*
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile
READY := .venv/.installed
DEV_READY := .venv/.installed-dev
NODE_READY := client-vscode/node_modules/.installed
VSIX := client-vscode/dist/stitch.vsix
EDITORS := .tools/conda/bin/code-server

# Python compiles the quarter of the packages that is ever imported, which saves over a minute.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo vsix test test-all lint lint-python lint-client setup editors

demo: $(READY)
	$(BIN)/stitch run examples/residual_net.py --out build/demo

vsix: $(VSIX)

test: SELECTION := -m 'not slow'
test test-all: lint $(VSIX)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup $(SELECTION)

lint: lint-python lint-client

lint-python: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-client: $(NODE_READY)
	npm --prefix client-vscode run lint

setup: $(DEV_READY) $(VSIX)

# A real VS Code and Neovim. Without them, or without chromium, their tests are skipped.
editors: $(EDITORS)

$(EDITORS):
	micromamba create --yes --quiet --prefix '$(CURDIR)/.tools/conda' --channel conda-forge \
		code-server=4.114 nvim=0.12

$(VSIX): $(NODE_READY) $(wildcard client-vscode/src/*.ts) client-vscode/README.md
	npm --prefix client-vscode run package

$(NODE_READY): client-vscode/package.json client-vscode/package-lock.json
	npm --prefix client-vscode ci --no-audit --no-fund
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) '$(CUDA)' --editable '.[cu13]'
	touch $@

$(DEV_READY): $(READY)
	$(PIP) --editable '.[cu13,dev,ray,train]'
	touch $@
