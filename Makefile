# Each target installs what it needs, and says so. Downloads are kept in the user's cache directory.

PROFILE ?= release
CARGO := scripts/with-llvm.sh cargo
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: instructions build demo test lint dist tools

# Leaves the command at target/release/bittile.
build:
	$(CARGO) build --profile $(PROFILE) -p bittile-cli

# Runs a quantized layer, on the GPU if there is one and else on the simulator, and prints its error.
demo:
	$(CARGO) run --profile $(PROFILE) -p bittile-cli -- verify tests/data/checkpoints/ct-w4-sym-g128

test: tools
	$(CARGO) test --workspace

lint: tools
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	git ls-files -z '*.py' | xargs -0 ruff check
	git ls-files -z '*.py' | xargs -0 ruff format --check
	git ls-files -z '*.py' | xargs -0 mypy

# The main loops' instruction counts, against their limits.
instructions: tools
	$(CARGO) bench --profile dev -p bittile --bench instructions

# Leaves an archive in dist/ that needs only the NVIDIA driver.
dist:
	scripts/with-llvm.sh --portable scripts/dist.sh

# Links ptxas, cuobjdump, nvdisasm, ruff and mypy into .tools/bin.
tools:
	@scripts/tools.sh
