# Every target sets up what it needs, in .venv and target.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# Importing torch loads libtpu, which would otherwise ask a cloud metadata server where it is.
export TPU_SKIP_MDS_QUERY := 1

CRATES := --workspace --features tpu-dist-launcher/hwloc

.PHONY: setup python-packages crates build demo test test-core test-tools lint bench wheel check-wheel check-git-install faults lock

setup: .venv/installed build

.venv/installed: requirements.lock pyproject.toml scripts/system-packages.sh
	scripts/system-packages.sh
	$(MAKE) --no-print-directory --jobs 2 python-packages crates
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	touch $@

python-packages:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirements requirements.lock

# The editable install would build these too, but only after the download.
crates:
	cargo build --release --locked $(CRATES)

build: .venv/installed
	$(BIN)/python python/build_native.py

demo: setup
	$(BIN)/tpurun --virtual v5e:2x2 examples/train_gpt.py

lint: setup
	cargo fmt --all --check
	cargo clippy --release --locked --all-targets $(CRATES) -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Two halves of about the same length, side by side: many tests wait, or keep only one core busy.
test: setup
	scripts/system-packages.sh test
	$(MAKE) --no-print-directory --jobs 2 --output-sync=target test-core test-tools

TOOL_TESTS := tests/launcher tests/ecosystem tests/test_check.py

test-core: lint
	cargo test --quiet --release --locked $(CRATES)
	$(BIN)/pytest -q -p no:cacheprovider --durations=5 $(TOOL_TESTS:%=--ignore=%)

test-tools: setup
	$(BIN)/pytest -q -p no:cacheprovider --durations=5 $(TOOL_TESTS)
	$(MAKE) --no-print-directory check-wheel

bench: setup
	$(BIN)/python benches/run.py
	$(BIN)/python benches/launcher.py
	cargo bench --quiet --package tpu-dist-compile-handshake --package tpu-dist-topology --bench '*'

wheel: .venv/installed
	$(BIN)/python -m hatchling build --target wheel --clean

check-wheel: wheel
	scripts/check-install.sh wheel

check-git-install: .venv/installed
	scripts/check-install.sh git

faults: setup
	$(BIN)/python tests/faults.py --seed 7 --faults 210

lock:
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip compile --quiet --no-header --no-annotate --all-extras --group dev --output-file requirements.lock pyproject.toml
