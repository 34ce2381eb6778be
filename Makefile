# `make help` lists the targets. To build and install the libraries, use CMake: see docs/install.md.

# Cargo cannot reach make's job server, and would warn about it.
unexport MAKEFLAGS MFLAGS

.DEFAULT_GOAL := help
# One step at a time, because some tests measure time.
.NOTPARALLEL:
.PHONY: help test setup lint test-rust test-rdma test-c test-stock test-ascend test-bridge test-package soak soak-simulation bench-simulation headers ptx
.PHONY: test-python wheels test-wheels prepare-tests build-library build-tests test-c-rdma test-guest test-cluster test-aarch64 test-servers test-upgrade bench soak-nics soak-fuzz soak-sanitizer soak-lanes soak-gpu-ring soak-verify soak-rdma soak-cluster soak-scale soak-selftest
.PHONY: soak-failover test-device-rdma test-stock-tcp test-stock-rdma test-bridge-tcp test-bridge-rdma
.PHONY: gpu gpu-kit test-gpu-rehearsal

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

test: setup ## Install what is missing, and run lint and all tests but the long ones
	tools/run-tests

setup: ## Install the Debian packages and Rust components that the tests need
	tools/install-test-tools

lint: setup ## Check the Rust, shell and Python sources, and the GPU kernel's PTX
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/src/lib.rs fuzz/targets/*.rs
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --test soft_roce -- -D warnings
	cargo check --locked --no-default-features
	tools/lint-scripts
	tools/compile-kernel

# What later steps would wait for with a core idle.
prepare-tests:
	tools/python-tools >/dev/null
	$(MAKE) -s -C tests/bridge objects OUT="$$(realpath -m --relative-to=tests/bridge -- "$${CARGO_TARGET_DIR:-target}/bridge")"
	for wheel in 0.3.9 0.3.11.post1 0.3.14 --c-api; do tools/stock-mooncake $$wheel >/dev/null || exit; done

build-library:
	cargo build --release --lib

build-tests:
	cargo test --locked --no-run
	cargo test --locked --no-run --test soft_roce

test-rust: setup ## Run the Rust tests
	cargo test --locked

test-rdma: setup ## Run the verbs tests on Soft-RoCE in a QEMU guest
	GUEST_SECONDS=1200 cargo test --locked --test soft_roce --config 'target."cfg(unix)".runner="tools/rdma-guest"'

test-device-rdma: setup ## Run the C suite's cases for device memory on Soft-RoCE
	c_tests/run rdma+cuda

test-c-rdma: setup ## Run the C suite on Soft-RoCE
	c_tests/run rdma

test-c: setup ## Run the C suite over TCP, TLS and shared memory, and a part of it with four lanes
	c_tests/run host
	LANES=4 c_tests/run shm -- '^(deepseek|fence/stops_a_frozen|final/a_run)|batch_canary|old_transfer|restarted'

test-guest: setup ## Check what the QEMU guest says when it hangs
	tests/guest/run

test-cluster: setup ## Run 64 hosts in network namespaces, under a few seconds of faults
	c_tests/cluster/run

test-stock: setup ## Run Weir against Mooncake's wheels, over TCP and RDMA
	tests/stock/run

test-stock-tcp test-stock-rdma: test-stock-%: setup
	tests/stock/run $*

test-ascend: setup ## Run the ADXL and HIXL faces, and Mooncake's NPU wheel on them
	tests/ascend/run

test-bridge: setup ## Run the C++ bridge, alone and under Mooncake's Store
	tests/bridge/run

test-bridge-tcp test-bridge-rdma: test-bridge-%: setup
	tests/bridge/run $*

test-python: setup ## Run the wheel, and one suite on both Weir and Mooncake 0.3.14
	tests/python/run

test-package: setup ## Install Weir, and build and run the examples against it
	tests/package/run

test-aarch64: ## Cross-build for aarch64, and run the C suite over TCP and shared memory under qemu-user
	c_tests/run-aarch64

wheels: setup ## Build the source archive, and manylinux wheels for x86-64 and aarch64
	tools/build-release

test-wheels: setup ## Test those, on more Pythons and on Soft-RoCE, and install from source and from git
	tests/python/run-release

test-servers: setup ## Run vLLM, SGLang and LMCache on the wheel; the first run installs 7 GB
	tests/servers/run

test-upgrade: setup ## Upgrade a cluster one node at a time from an earlier release, which it builds
	tests/stock/run-upgrade

bench: setup ## Compare with Weir's peers and the machine's limits, and write docs/performance.md and its chart
	tools/compare.py --write

gpu-kit: setup ## Pack what `make gpu` needs into target/gpu-kit; KIT="--python 3.12" passes options
	tools/gpu_kit.py $(KIT)

gpu: ## Run every GPU test and benchmark from that kit, offline and in 9 minutes, and leave the results in OUT
	tools/gpu.py $(if $(OUT),--out "$(OUT)")

test-gpu-rehearsal: setup ## Rehearse a part of `make gpu` on the double of the CUDA driver; WHOLE=1 for all of it
	tests/gpu/run

soak: soak-simulation soak-fuzz soak-sanitizer soak-lanes soak-gpu-ring soak-verify soak-rdma soak-nics soak-failover soak-cluster soak-scale soak-selftest ## Run the long tests

SIMULATE = cargo test --locked --lib --config profile.dev.package.weir.opt-level=2

soak-simulation: SEEDS ?= 0..100000
soak-simulation: NIC ?= $(if $(findstring ..,$(SEEDS)),mlx5 rxe,mixed)
soak-simulation: ## Simulate routers, rails and streams on SEEDS, a range or one seed to print, for each NIC: mlx5, rxe, mixed
	for nic in $(NIC); do NIC=$$nic SEEDS=$(SEEDS) $(SIMULATE) sim::soak -- --ignored --nocapture || exit; done

bench-simulation: ## Measure rates and failover on eight simulated 400 Gb/s rails
	$(SIMULATE) sim::speed::figures -- --ignored --nocapture

soak-fuzz: ## Fuzz each parser of a peer's bytes for 10 minutes
	fuzz/run

soak-sanitizer: ## Run the C suite under AddressSanitizer
	c_tests/run-sanitized

soak-lanes: ## Run the C suite with four lanes to each peer, as on a host with 32 cores
	LANES=4 c_tests/run tcp tls shm tcp+cuda

soak-gpu-ring: ## Run all the C suite's cases for device memory over a GPU ring, on the CUDA double
	c_tests/run ring+cuda -- '.|soak'

soak-verify: ## Run the C suite with WEIR_VERIFY
	VERIFY=1 c_tests/run tcp tls shm

soak-rdma: setup ## Run the C suite on Soft-RoCE with two CPUs and the real clock
	GUEST_REAL_TIME=1 c_tests/run rdma

soak-nics: setup ## Bring NICs up, back and to new addresses under running engines, on Soft-RoCE
	cargo test --locked --test soft_roce --config 'target."cfg(unix)".runner="tools/rdma-guest"' -- \
	  --include-ignored --nocapture returns::

soak-failover: setup ## Cut cables under transfers between Weir and Mooncake's wheels, on Soft-RoCE
	tests/stock/run rdma -- soak_failover

soak-cluster: setup ## Run the 64 hosts for 30 minutes, with a new seed
	c_tests/cluster/run 1800 "$$(date +%s)"

soak-scale: setup ## Measure cost by size, and the harm that a frozen or dead peer does
	GUEST_REAL_TIME=1 c_tests/run tcp shm rdma -- '^(scale|isolation)/soak'

soak-selftest: CUDA := $(CURDIR)/target/c_tests/cuda-13000
soak-selftest: setup ## Run `weir selftest` against hangs, and on Soft-RoCE with isolated rails and GPUs
	cargo test --locked --test command selftest -- --ignored
	$(MAKE) -C c_tests OUT=$(CURDIR)/target/c_tests $(CUDA)/libcuda.so.1
	LD_LIBRARY_PATH=$(CUDA) cargo test --locked --test soft_roce \
		--config 'target."cfg(unix)".runner="tools/rdma-guest"' selftest -- --ignored

headers: ## Write include/*.h again from src/ffi
	WEIR_WRITE_HEADERS=1 cargo test --test headers

ptx: ## Compile the GPU kernel again, with NVIDIA's tools from PyPI
	tools/compile-kernel --write
