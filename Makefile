BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
UV := $(or $(shell command -v uv),$(CURDIR)/.tools/uv/bin/uv)
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) micromamba)
INSTALL := $(UV) pip install --quiet --system-certs --python .venv --compile-bytecode --upgrade
# uv compiles no editable source, and Python may be set not to cache bytecode itself.
COMPILE := $(BIN)/python -m compileall -q src

.PHONY: browser llama postgresql programs install demo docs lint pytest test coverage

install: .venv/installed

# From the root directory, so that a version manager does not look for .python-version's Python.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.tools/uv"
	.tools/uv/bin/pip install --quiet uv

# uv finds the Python of .python-version, or downloads it.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --system-certs --clear --seed .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	$(INSTALL) --editable '.[dev]'
	$(COMPILE)
	touch $@ .venv/installed

# The pages are tested in Debian's Chromium and Firefox, and against the rules of axe-core.
browser: .tools/axe/node_modules/axe-core/axe.min.js .tools/geckodriver/bin/geckodriver
	@{ command -v chromium && command -v firefox-esr; } >/dev/null || { $(SUDO) apt-get update -qq && \
		$(SUDO) apt-get install -y -qq --no-install-recommends chromium firefox-esr fonts-liberation; }

.tools/geckodriver/bin/geckodriver:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.tools/geckodriver --override-channels \
		--channel conda-forge geckodriver

.tools/axe/node_modules/axe-core/axe.min.js:
	@command -v npm >/dev/null || { $(SUDO) apt-get update -qq && \
		$(SUDO) apt-get install -y -qq --no-install-recommends npm; }
	npm install --prefix .tools/axe --silent --no-audit --no-fund --no-update-notifier \
		--no-package-lock --ignore-scripts axe-core

# The SQL reader is tested against Debian's PostgreSQL, which the tests start on loopback.
postgresql:
	@command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || { \
		$(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends postgresql; }

# The openai engine is tested against conda-forge's llama.cpp, which the tests start on loopback.
# Where it cannot be installed, those tests say so and skip.
llama:
	@test -x .tools/llama/bin/llama-server || \
		$(CONDA) create --yes --quiet --prefix $(CURDIR)/.tools/llama --override-channels \
			--channel conda-forge 'llama.cpp=9222=cpu*' || \
		echo "llama.cpp could not be installed: it takes micromamba, mamba or conda."

demo: install
	$(BIN)/chartfuse demo

docs: .venv/installed-dev
	$(BIN)/python -m scripts.reference
	$(BIN)/zensical build --strict

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# One at a time, because apt and conda each lock their database.
programs:
	$(MAKE) --jobs 1 browser llama postgresql

pytest: .venv/installed-dev programs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(PYTEST_OPTIONS)

test:
	$(MAKE) --jobs 2 pytest lint

coverage:
	$(MAKE) pytest PYTEST_OPTIONS=--cov
