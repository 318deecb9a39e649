# Each target sets up what it needs in .venv. It takes Python 3.10 or later and a C++17 compiler.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := CMakeLists.txt pyproject.toml $(shell find csrc -type f)
CXX_FILES := $(shell find csrc benchmarks tests -name '*.h' -o -name '*.c' -o -name '*.cpp')

.PHONY: demo test lint bench

demo: .venv/.built
	$(BIN)/qcompile bench

test: .venv/.built
	$(BIN)/pytest -q -n auto --maxprocesses 4

# mypy cannot follow passes/ to qcompile.passes in the checkout, so it reads the package as it installs.
lint: .venv/.built
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	rm -rf build/typed && mkdir -p build/typed
	cp -r qcompile build/typed/ && cp -r passes build/typed/qcompile/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p qcompile

bench: .venv/.built
	$(BIN)/pip install -q --no-build-isolation -e '.[bench]'
	$(BIN)/python benchmarks/speed.py

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q scikit-build-core nanobind cmake ninja
	touch $@

.venv/.built: .venv/.torch $(SOURCES)
	$(BIN)/pip install -q --no-build-isolation -e '.[dev]'
	touch $@
