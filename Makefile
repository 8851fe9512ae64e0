# Each target makes .venv and installs what it needs. To use an environment of your own: make test RUN=python
PYTHON ?= python3
RUN ?= .venv/bin/python
# CI sets this to constraints.txt. Without it, pip takes the newest versions that pyproject.toml allows.
CONSTRAINTS ?=
needs = $(if $(filter .venv/bin/python,$(RUN)),.venv/.has-$(1))
# The tests start many processes, each of which would otherwise compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE
GPU_TESTS = gpu-gradients gpu-resuming gpu-memory gpu-features
IN_TIME = timeout --foreground --signal=INT --kill-after=15 570 $(RUN)
GPU_BENCH = $(IN_TIME) -m tools.bench --device cuda --torchcompile --generated-data

.PHONY: $(GPU_TESTS) gpu-setup gpu-speed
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

# Evidence from a GPU, most valuable first. Each part can run alone, and is ended before it takes ten minutes.
# Only gpu-setup needs a network. `make -k gpu` goes on after a part fails.
gpu: test-gpu gpu-speed gpu-speed-vit-b-32-datacomp gpu-speed-eva02 gpu-speed-convnext

gpu-setup: $(call needs,dev) .bench/peer

test-gpu: $(GPU_TESTS)

$(GPU_TESTS): gpu-%: $(call needs,dev)
	CLIPMILL_REQUIRE=cuda $(IN_TIME) -m pytest -v tests/cuda/test_$*.py $(ARGS)

gpu-speed: gpu-setup
	$(GPU_BENCH) --only end-to-end step $(ARGS)

# Any row of tools/bench/speed_table.py. Those of SigLIP, NaFlex and RoBERTa download files.
gpu-speed-%: gpu-setup
	$(GPU_BENCH) --only table --rows $* $(ARGS)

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
