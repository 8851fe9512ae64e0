# Each target makes .venv and installs what it needs. To use an environment of your own: make test RUN=python
PYTHON ?= python3
RUN ?= .venv/bin/python
# CI sets this to constraints.txt. Without it, pip takes the newest versions that pyproject.toml allows.
CONSTRAINTS ?=
needs = $(if $(filter .venv/bin/python,$(RUN)),.venv/.has-$(1))
# The tests start many processes, each of which would otherwise compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-cluster test-gpu gpu lint reference bench bench-reshard

demo: $(call needs,clipmill)
	$(RUN) -m clipmill demo $(ARGS)

test: $(call needs,dev) .bench/peer
	$(RUN) -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(call needs,dev) .bench/peer
	$(RUN) -m pytest -n 2 -m slow $(ARGS)

# As root, with SLURM installed as in .ci/run. The tests share one cluster, so they run one at a time.
test-cluster: $(call needs,dev) .minio/bin/minio
	PATH="$$PATH:$(CURDIR)/.minio/bin" CLIPMILL_REQUIRE=minio,netns,slurm \
		tools/cluster/with-slurm.sh $(RUN) -m pytest -m "slurm or minio or netns" $(ARGS)

test-gpu: $(call needs,dev)
	$(RUN) -c "import torch; assert torch.cuda.is_available(), 'there is no GPU to test on'"
	$(RUN) -m pytest -m cuda $(ARGS)

gpu: test-gpu
	$(MAKE) bench ARGS=--all

lint: .venv/.has-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

reference: $(call needs,clipmill)
	$(RUN) -m tools.reference

bench: $(call needs,bench) .bench/peer
	PATH="$$PATH:$(CURDIR)/.minio/bin" $(RUN) -m tools.bench $(ARGS)

bench-reshard: $(call needs,bench)
	$(RUN) -m tools.bench.reshard $(ARGS)

# open_clip's trainer crashes with webdataset 1.x, so it gets an older one in a folder of its own.
.bench/peer: | $(call needs,clipmill)
	$(RUN) -m pip install --quiet --no-deps --target $@ webdataset==0.2.86

.minio/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.minio" --override-channels --channel conda-forge minio-server

.venv/.has-%: pyproject.toml $(CONSTRAINTS)
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install $(addprefix --constraint ,$(CONSTRAINTS)) --editable ".$(if $(filter clipmill,$*),,[$*])"
	touch $@
