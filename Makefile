# Each target installs what it needs, and says so. Downloads are kept in the user's cache directory.

PROFILE ?= release
# In f16, which every supported GPU has.
DEMO := tests/data/checkpoints/ct-w4-sym-g128 --dtype f16
CARGO := scripts/with-llvm.sh cargo
BITTILE ?= $(CARGO) run --profile $(PROFILE) -p bittile-cli --
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: test-engines check-serving check-torch-ops check-release test-candle check-logits check-installs test-python wheel instructions build demo demo-driver test lint dist dist-aarch64 check-dist tools

# Leaves the command at target/release/bittile.
build:
	$(CARGO) build --profile $(PROFILE) -p bittile-cli

# Runs a checkpoint's layers, on the GPU if there is one and else on the simulator. Prints the tensor-core instructions
# that they take, and their errors.
demo:
	$(BITTILE) inspect $(DEMO)
	$(BITTILE) verify $(DEMO) --m 1,200

# The same through the CUDA driver's interface, with the test driver as an H100.
demo-driver:
	scripts/with-test-driver.sh h100 $(MAKE) demo

test: tools
	$(CARGO) test --workspace

# The Python package and the benchmark, on a CPU build of torch. Naming an example gives every crate the features that
# it has in `make test`, so that none is compiled twice.
test-python:
	$(CARGO) build --workspace --lib --example nf4
	scripts/test-python.sh

# The plugins and `from_pretrained`, inside the real vLLM, SGLang and transformers, which it installs.
test-engines:
	$(CARGO) build --workspace --lib --example nf4
	scripts/test-engines.sh

# Builds a user's crate into torch ops with maturin, and runs it.
check-torch-ops:
	scripts/with-llvm.sh scripts/check-torch-ops.sh

# Only the tests of what programs written for the release rely on. `test` and `test-python` include them.
check-release:
	$(CARGO) test --workspace --test release
	$(CARGO) test --workspace --test cli release::
	$(CARGO) test --workspace --doc ReleasedPrograms
	$(CARGO) build --workspace --lib --example nf4
	scripts/test-python.sh python/tests/test_release.py

# Lints and tests candle/ and examples/generate, which are a workspace of their own.
test-candle:
	scripts/with-llvm.sh scripts/check-candle.sh

# Runs a real quantized model against transformers. Downloads the model, torch and transformers.
check-logits:
	scripts/with-llvm.sh scripts/check-logits.sh

# Asks that model a question through `vllm serve`, runs vLLM's compiler, and rehearses scripts/serving.sh.
check-serving:
	$(CARGO) build --workspace --lib --example nf4
	BITTILE_MODEL=$$(scripts/smollm2.sh) scripts/test-engines.sh -s python/tests/engines/check_serving.py

# Installs the last commit as Rust users would, outside the checkout.
check-installs:
	scripts/with-llvm.sh scripts/check-installs.sh

lint: tools
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	git ls-files -z '*.py' '*.pyi' | xargs -0 ruff check
	git ls-files -z '*.py' '*.pyi' | xargs -0 ruff format --check
	git ls-files -z '*.py' '*.pyi' ':!*/tests/*' | xargs -0 mypy --python-executable "$$(scripts/torch-env.sh)"

# Instruction counts against their limits, from the same build as the tests. COUNTS holds the program's arguments.
instructions: tools
	$(CARGO) test --workspace --bench instructions -- $(COUNTS)

# Leaves an archive in dist/ that needs only the NVIDIA driver.
dist:
	scripts/with-llvm.sh --portable scripts/dist.sh

# Cross-builds the archive and the wheel for Arm hosts on Debian 12, and runs both under qemu.
dist-aarch64:
	scripts/with-aarch64.sh scripts/dist.sh
	scripts/with-aarch64.sh scripts/wheel.sh dist
	scripts/with-aarch64.sh scripts/check-aarch64.sh dist/bittile-*-aarch64-linux.tar.xz

# Builds the archive twice, since the second build meets what the first has left, and rehearses its scripts.
check-dist:
	$(MAKE) dist
	$(MAKE) dist
	scripts/check-dist.sh dist/bittile-*-"$$(uname -m)"-linux.tar.xz

# Leaves the Python wheel in dist/.
wheel:
	scripts/with-llvm.sh --portable scripts/wheel.sh dist

# Links ptxas, cuobjdump, nvdisasm, ruff and mypy into .tools/bin.
tools:
	@scripts/tools.sh
