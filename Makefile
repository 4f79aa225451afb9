PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard ops/cpu/native/*)
INSTALLED := pyproject.toml CMakeLists.txt main.py moved.py public.py $(NATIVE)

.PHONY: run install test test-neon lint

run: .venv/built
	$(BIN)/python main.py

install: .venv/built
	$(BIN)/python scripts/install_device.py $(DEVICE)

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

test-neon:
	scripts/test_neon.sh

lint: .venv/built-dev build/types/paddlewheel/__init__.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(wildcard tests/ops/*/*.cc tests/ops/*/*.cpp)
	$(BIN)/mypy -p paddlewheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installing brings Paddle's CPU build back, so the script restores an accelerator's if there was one.
.venv/built: $(INSTALLED) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python scripts/install_device.py
	touch $@

.venv/built-dev: $(INSTALLED) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python scripts/install_device.py
	touch .venv/built $@

# mypy needs the top-level folders under the name that they are installed as.
build/types/paddlewheel/__init__.py:
	mkdir -p $(@D)
	for part in main.py moved.py conf models ops runner; do ln -sfn ../../../$$part $(@D)/$$part; done
	ln -s ../../../public.py $@
