PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# A strict editable install links each source file, so it is done again whenever the list of files changes.
FILES := $(shell find api schema recorder analysis -type f -not -path '*/__pycache__/*' | sort | cksum | cut -d' ' -f1)
LINKED := $(VENV)/.linked-$(FILES)

.PHONY: released simulators robots lerobot windows firefox demo test faults lint bench gpu

demo: $(VENV)/.with-torch,box2d $(LINKED)
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.with-dev $(LINKED)
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

faults: $(VENV)/.with-dev $(LINKED)
	$(BIN)/python -m pytest -s tests/faults --full-faults

# In an environment of its own, since these packages need other versions of Gymnasium and MuJoCo than the pinned ones.
simulators: $(VENV)/simulators/.installed
	JAX_PLATFORMS=cpu $(VENV)/simulators/bin/python -m pytest tests/simulators $(ARGS)

# d3rlpy pins a Gymnasium that is too old, so what else it needs is named here.
$(VENV)/simulators/.installed: pyproject.toml $(shell find api schema recorder analysis -type f -not -name '*.pyc')
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check '.[simulators]' "$$(grep '^torch==' constraints.txt)" \
		colorama dataclasses-json gym scikit-learn structlog
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps 'd3rlpy==2.8.*'
	touch $@

# Meta-World needs MuJoCo 3.3, and the dm_control of that time an older NumPy.
robots: $(VENV)/robots/.installed $(VENV)/.with-dev $(LINKED)
	ROLLBOOK_OTHER_PYTHON=$(abspath $(BIN))/python $(VENV)/robots/bin/python -m pytest tests/simulators/test_scenes.py $(ARGS)

$(VENV)/robots/.installed: pyproject.toml $(shell find api schema recorder analysis -type f -not -name '*.pyc')
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check . dm_control gymnasium-robotics hypothesis \
		metaworld 'numpy<2.4' pytest shimmy
	touch $@

# LeRobot needs Python 3.12 and an older PyAV. Of robomimic only the loader is used, and its other needs are large.
lerobot: $(VENV)/lerobot/.installed $(VENV)/.with-dev $(LINKED)
	ROLLBOOK_LEROBOT=$(abspath $(<D))/bin/python $(BIN)/python -m pytest tests/peers $(ARGS)

$(VENV)/lerobot/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python=3.12 pip \
		'pytorch-cpu=2.10' 'torchvision=0.25=cpu*' 'torchcodec=*=cpu*'
	$(@D)/bin/python -m pip install --quiet 'lerobot[dataset]==0.7.1' 'torch==2.10.*' 'torchvision==0.25.*' h5py
	$(@D)/bin/python -m pip install --quiet --no-deps robomimic==0.3.0
	touch $@

# The viewer's main tests in Debian's firefox-esr. Later versions of Playwright send it a command that it lacks.
firefox: $(VENV)/.with-dev $(LINKED) $(VENV)/firefox
	ROLLBOOK_BROWSER=firefox PYTHONPATH=$(abspath $(VENV))/firefox $(BIN)/python -m pytest \
		$(addprefix tests/analysis/web/test_,report.py navigation.py display.py walk.py) $(ARGS)

$(VENV)/firefox: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --target $@ playwright==1.62.0

# Windows Python under Wine, with a wheel of this checkout. It needs wine, wine64 and micromamba.
WINDOWS := $(abspath $(VENV))/windows
WINDOWS_PIP := $(PIP) --platform win_amd64 --python-version 3.11 --only-binary :all: --no-compile --upgrade \
	--target $(WINDOWS)/python/Lib/site-packages
# The overrides keep Wine from offering to download .NET and a browser.
WINE := WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=;ucrtbase=n,b'

windows: SHELL := bash -o pipefail
windows: $(WINDOWS)/.installed
	$(WINE) wine $(WINDOWS)/python/python.exe -m pytest -p windows_suite $(ARGS) </dev/null 2>&1 | cat

$(WINDOWS)/.installed: $(WINDOWS)/.dependencies $(shell find api schema recorder analysis -type f -not -name '*.pyc')
	$(WINDOWS_PIP) --no-deps .
	touch $@

# pip reads environment markers for this machine, so what only Windows needs is named here.
# Typer uses pydantic, whose later builds need a DLL that Wine 8 lacks.
$(WINDOWS)/.dependencies: pyproject.toml | $(BIN)/python $(WINDOWS)/wine
	$(WINDOWS_PIP) '.[pettingzoo]' hypothesis httpx pandas playwright pytest colorama tzdata 'pydantic<2.7'
	touch $@

$(WINDOWS)/wine:
	micromamba create --yes --quiet --prefix $(WINDOWS)/python --channel conda-forge --platform win-64 python=3.11
	$(WINE) wine winecfg -v win10

# A release is installed beside this code. RELEASE=85daea5 is the first, which needs imageio.
RELEASE := afddba8
released: $(VENV)/.with-dev $(LINKED) $(VENV)/$(RELEASE)/site
	ROLLBOOK_RELEASED=$(VENV)/$(RELEASE) $(BIN)/python -m pytest tests/release $(ARGS)

$(VENV)/$(RELEASE)/site: | $(BIN)/python
	mkdir -p $(@D)/source
	git archive $(RELEASE) | tar -x -C $(@D)/source
	$(PIP) --no-deps --target $@ $(@D)/source imageio

lint: $(VENV)/.with-dev $(LINKED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p rollbook

bench: $(VENV)/.with-bench $(LINKED)
	$(BIN)/python -m benchmarks.run $(ARGS)

gpu: $(VENV)/.with-dev $(LINKED)
	$(BIN)/python -m pytest -q -m cuda tests/recorder
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[$*]' --config-settings editable_mode=strict
	rm -f $(VENV)/.linked-*
	touch $(LINKED) $@

$(LINKED): | $(BIN)/python
	test -e $@ || $(PIP) --no-deps --editable . --config-settings editable_mode=strict
	rm -f $(VENV)/.linked-*
	touch $@
