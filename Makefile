# Debian's own Python where it is new enough: the users of the test cluster cannot run one under root's home.
PYTHON ?= $(shell /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo /usr/bin/python3 || echo python3)
BIN = .venv/bin
CLUSTER_PACKAGES = slurm-wlm slurmdbd munge mariadb-server iproute2 environment-modules git procps tmux chromium curl openssl \
	openssh-server openssh-client libpam-oath tcsh gcc libc6-dev strace python3-fusepy
HEAVY_PACKAGES = openmpi-bin libopenmpi-dev libpmix2 docker-registry busybox-static g++
# Cluster tests mostly wait for Slurm, so more workers than cores pay.
WORKERS ?= 4
# These tests use the cluster, but what they test does not depend on Slurm's release.
ANY_RELEASE = tests/client tests/recipes tests/serving/llm tests/runtime/metrics tests/runtime/resuming \
	tests/runtime/rank/test_containers.py tests/runtime/rank/test_launchers.py tests/runtime/supervisor/test_chaos.py \
	tests/serving/test_code_server.py tests/serving/test_old_linux.py tests/cluster/test_pyslurm.py
TEST_RELEASE = $(BIN)/pytest -n $(WORKERS) --dist worksteal $(addprefix --ignore=,$(ANY_RELEASE))

# Debian's packages, if they are missing and we are root. Their services are not needed, and are left off.
define debian
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(1) >/dev/null 2>&1; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 \
		apt-get install -y -qq --no-install-recommends $(1); fi
endef

.PHONY: demo test test-fast test-gpu test-heavy test-releases check bench docs screenshot constraints cluster-packages

demo: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python examples/demo.py

test: .venv/ready .venv/triton cluster-packages
	$(BIN)/pytest -n $(WORKERS) --dist worksteal

test-fast: .venv-fast/ready
	.venv-fast/bin/pytest -n 2 --dist worksteal -m 'not cluster and not heavy and not gpu' @tests/fast.txt

test-heavy: .venv/ready .venv/triton .venv-heavy/ready .venv-old/ready .venv-tools/ready .venv-bullseye/ready \
		.venv-slurm/ready cluster-packages
	$(call debian,$(HEAVY_PACKAGES))
	$(BIN)/pytest -n 2 -m heavy
	$(MAKE) test-releases

# The check comes first, so that a machine with no GPU downloads nothing.
test-gpu:
	@nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' || \
		{ echo "This machine has no NVIDIA GPU that nvidia-smi can find, so no GPU test was run." >&2; exit 1; }
	$(MAKE) .venv/ready .venv/triton .venv-heavy/ready
	$(BIN)/pytest -m gpu

test-releases: .venv/ready .venv/triton .venv-slurm/ready cluster-packages
	$(TEST_RELEASE) -m 'cluster and not heavy and not gpu'
	TEST_SLURM=24.11 $(TEST_RELEASE) -m 'cluster and not gpu'
	TEST_SLURM=26.05 $(TEST_RELEASE) -m 'cluster and not gpu'

check: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready .venv/triton .venv-heavy/ready .venv-tools/ready cluster-packages
	$(BIN)/python -m benchmarks.finish
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.probe
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.restart
	$(BIN)/python -m benchmarks.screens
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.output
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.data_path
	$(BIN)/python -m benchmarks.infer
	$(BIN)/python -m benchmarks.remote
	$(BIN)/python -m benchmarks.language

docs: .venv/ready
	$(BIN)/python -m tests.reference > docs/commands.md

screenshot: .venv/ready cluster-packages
	$(BIN)/python -m tests.tui.screenshot

# The pins come from a new environment, so that they hold nothing that is no longer needed.
constraints:
	$(PYTHON) -m venv --clear .venv-constraints
	.venv-constraints/bin/pip install --quiet --editable '.[dev]'
	echo '# The releases that development and CI use. `make constraints` writes this file.' > constraints.txt
	.venv-constraints/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' >> constraints.txt
	rm -r .venv-constraints

cluster-packages:
	$(call debian,$(CLUSTER_PACKAGES))

.venv/ready: pyproject.toml constraints.txt
	$(call debian,python3-venv libpython3-dev)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-fast/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-fast
	.venv-fast/bin/pip install --quiet --constraint constraints.txt --editable '.[test-fast]'
	touch $@

# The test cluster has no network. It gets the wheels that the product would download, and one Triton made of them.
.venv/triton: computeai_hpc/serving/deployments/triton_wheel.py .venv/ready
	$(BIN)/python -m tests.downloads

# A user's environment, which has the frameworks and not this package.
.venv-heavy/ready: tests/heavy/requirements.txt | .venv/ready
	$(PYTHON) -m venv .venv-heavy
	.venv-heavy/bin/pip install --quiet --requirement $<
	touch $@

# The same with releases that are two years old, for the probe.
.venv-old/ready: tests/heavy/requirements-old.txt
	$(PYTHON) -m venv .venv-old
	.venv-old/bin/pip install --quiet --requirement $<
	touch $@

# The language models' tools, each in its own environment, and one small model.
.venv-tools/ready: computeai_hpc/registry/tools/tools.toml | .venv/ready
	$(BIN)/python -m tests.heavy.tools
	touch $@

.venv-slurm/ready: | .venv/ready
	$(call debian,debootstrap patchelf)
	$(BIN)/python -m tests.cluster.releases
	touch $@

.venv-bullseye/ready: | .venv/ready
	$(call debian,debootstrap)
	$(BIN)/python -m tests.heavy.old_linux
	touch $@
