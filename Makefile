# Needs only Python 3.11+ and make. uv is installed into .tools/ if it is not on the PATH.
PYTHON ?= python3
UV := $(or $(shell command -v uv 2>/dev/null),.tools/bin/uv)
# The newest jax needs a newer Python than the oldest that upslope takes.
NEWEST ?= $(shell bash .ci/newest-python)
RUN = $(UV) run --locked --python $(NEWEST)
PYTEST = $(RUN) pytest --quiet --numprocesses 2 --dist worksteal
WITH_GYMNAX := $(UV) run --isolated --no-project --python $(PYTHON) --with-editable . \
	--with 'gymnax>=1,<2' --with pytest --with hypothesis
GYMNAX_PYTEST := $(WITH_GYMNAX) pytest --quiet tests/envs/test_gymnax.py

# Ray calls outside addresses as it starts, so it only ever runs with no way out.
SEALED := bash tests/support/sealed
SIMULATORS := .venv-simulators
RAY_PYTEST := $(SEALED) .venv/bin/pytest --quiet -rfEs

export UV_COMPILE_BYTECODE := 1

.PHONY: demo install test test-integration test-agents test-docs test-slow test-breadth test-learning test-minatar
.PHONY: test-ray test-ray-slow bench-ray bench-scores bench-efficiency bench-defaults
.PHONY: test-simulators bench-simulators bench-gpu
.PHONY: test-gymnax test-install test-versions support-table reference docs lint format bench

demo: $(UV)  ## Install, train CartPole on the compiled path and check the score.
	$(UV) run --locked --no-dev python examples/cartpole.py

install: $(UV)  ## Create .venv with the development tools.
	$(UV) sync --locked --python $(NEWEST)

test: $(UV)  ## The tests that are quick and need only .venv.
	$(PYTEST)

test-integration: $(UV)  ## The tests that compile whole runs of their own.
	$(PYTEST) -m 'integration and not slow'

test-agents: $(UV)  ## Every agent through check_agent.
	$(PYTEST) -m agents

test-docs: $(UV)  ## The code in the README and the manual.
	$(PYTEST) -m docs

test-slow: test-breadth test-learning test-minatar test-ray-slow test-simulators  ## All that is too long for `make test`.

test-breadth: $(UV)  ## Every agent through every contract and awkward environment.
	$(PYTEST) -m 'slow and not learning and not gymnax and not ray'

test-learning: $(UV)  ## Learning over several seeds, and exactness again, with the full compiler.
	XLA_FLAGS= $(PYTEST) -rfEP -m '(learning or exact and not slow) and not gymnax and not ray'

test-minatar: $(UV)  ## Learning from pixels.
	XLA_FLAGS= $(GYMNAX_PYTEST) -rfEP -m 'gymnax and learning'

test-ray: install  ## Every mode and fault on a real Ray, and a cluster of two nodes.
	$(RAY_PYTEST) -m 'ray and not slow'

test-ray-slow: install  ## More agents on Ray, and learning there.
	XLA_FLAGS= $(RAY_PYTEST) -rfEsP -m 'ray and (slow or exact)'

test-gymnax: $(UV)  ## gymnax caps jax and gymnasium, so it gets an environment of its own.
	$(GYMNAX_PYTEST) -m 'gymnax and not slow'

test-simulators: $(SIMULATORS)  ## The adapters against the real Playground, Jumanji and EnvPool.
	$(SEALED) $(SIMULATORS)/bin/pytest --quiet tests/envs/test_simulators.py -m simulators

$(SIMULATORS): pyproject.toml | $(UV)  # These take 2 GB, so they stay out of .venv.
	$(UV) venv --quiet --clear --python $(PYTHON) $@
	$(UV) pip install --quiet --python $@ --editable '.[mujoco]' pytest hypothesis \
		'playground>=0.2,<0.3' 'jumanji>=1.1,<2' dm-tree 'envpool>=1.2,<2'

test-install: $(UV)  ## A wheel and a git install each run the main job outside the checkout.
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) bash .ci/check-install

test-versions: $(UV)  ## The oldest jax and gymnasium allowed, and the newest.
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) NEWEST=$(NEWEST) bash .ci/check-versions

support-table: $(UV)  ## Trace every combination, and write the table in docs/support.md.
	$(RUN) python -m tests.support.matrix

reference: $(UV)  ## Write the manual's reference pages, settings tables and results tables.
	$(RUN) python -m tests.support.reference

docs: $(UV)  ## Build the manual as a site, in site/. A warning fails it.
	$(RUN) mkdocs build --strict

lint: $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

format: $(UV)
	$(RUN) ruff format
	$(RUN) ruff check --fix

bench: $(UV)  ## Speed and memory beside the peers. Run nothing else meanwhile.
	$(RUN) --group bench python -m benchmarks.speed.compare

bench-scores: $(UV)  ## The presets beside published scores. It takes hours.
	$(RUN) --group bench python -m benchmarks.scores.presets classic box2d mujoco
	$(WITH_GYMNAX) python -m benchmarks.scores.presets minatar
	$(RUN) --group bench python -m benchmarks.scores.equal_time

bench-efficiency: $(UV)  ## Scores from few steps, beside SBX. It takes about two hours.
	$(RUN) --group bench python -m benchmarks.scores.efficiency

bench-defaults: $(UV)  ## The defaults beside Stable-Baselines3's, on tasks that did not shape them.
	$(RUN) --group bench python -m benchmarks.scores.defaults

bench-simulators: $(SIMULATORS)  ## Playground's score, EnvPool's speed and the cost of resets.
	$(SEALED) $(SIMULATORS)/bin/python -m benchmarks.speed.suites

bench-gpu:  ## The contracts, and speed beside rejax, in the Python that has the GPU's jax.
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest --quiet --numprocesses auto --maxprocesses 14 \
		--dist worksteal -m 'not slow and not agents' tests/contracts tests/runners/test_runners.py
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.speed.gpu

bench-ray: install  ## Scaling on Ray, and speed beside RLlib.
	.venv/bin/python -m benchmarks.speed.on_ray --install
	$(SEALED) .venv/bin/python -m benchmarks.speed.on_ray

.tools/bin/uv:
	$(PYTHON) -m venv .tools && .tools/bin/python -m pip install --quiet uv \
		|| $(PYTHON) -m pip install --quiet --upgrade --target .tools uv
