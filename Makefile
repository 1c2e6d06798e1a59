# Each target installs what it needs, and says so. Downloads are kept in the user's cache directory.

PROFILE ?= release
CARGO := scripts/with-llvm.sh cargo
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: test-candle check-logits check-installs test-python wheel instructions build demo test lint dist tools

# Leaves the command at target/release/bittile.
build:
	$(CARGO) build --profile $(PROFILE) -p bittile-cli

# Runs a quantized layer, on the GPU if there is one and else on the simulator, and prints its error.
demo:
	$(CARGO) run --profile $(PROFILE) -p bittile-cli -- verify tests/data/checkpoints/ct-w4-sym-g128

test: tools
	$(CARGO) test --workspace

# The Python package and the benchmark, on a CPU build of torch. Naming an example gives every crate the features that
# it has in `make test`, so that none is compiled twice.
test-python:
	$(CARGO) build --workspace --lib --example nf4
	scripts/test-python.sh

# Lints and tests candle/ and examples/generate, which are a workspace of their own.
test-candle:
	scripts/with-llvm.sh scripts/check-candle.sh

# Runs a real quantized model against transformers. Downloads the model, torch and transformers.
check-logits:
	scripts/with-llvm.sh scripts/check-logits.sh

# Installs the last commit as Rust users would, outside the checkout.
check-installs:
	scripts/with-llvm.sh scripts/check-installs.sh

lint: tools
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	git ls-files -z '*.py' '*.pyi' | xargs -0 ruff check
	git ls-files -z '*.py' '*.pyi' | xargs -0 ruff format --check
	git ls-files -z '*.py' '*.pyi' ':!*/tests/*' | xargs -0 mypy --python-executable "$$(scripts/torch-env.sh)"

# The main loops' instruction counts, against their limits.
instructions: tools
	$(CARGO) bench --profile dev -p bittile --bench instructions

# Leaves an archive in dist/ that needs only the NVIDIA driver.
dist:
	scripts/with-llvm.sh --portable scripts/dist.sh

# Leaves the Python wheel in dist/.
wheel:
	scripts/with-llvm.sh --portable scripts/wheel.sh dist

# Links ptxas, cuobjdump, nvdisasm, ruff and mypy into .tools/bin.
tools:
	@scripts/tools.sh
