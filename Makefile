# make test [APP=paddle_resnet] [FULL=1] [DEVICE=cuda] [JOBS=1]
# make test-common [FULL=1]
# make test-release [APP=paddle_resnet] [DEVICE=cuda] [DATA=FOLDER]
# make test-cluster [APP=paddle_resnet] [DATA=FOLDER]    make lint    make results
# make benchmark [ONLY="resnet50 gc"] [DATA=FOLDER] [EARLIER=CHECKOUT]
# make device-report APP=paddle_resnet [DEVICE=cuda] [DATA=FOLDER] [OUT=FILE]
# make lock [APP=paddle_resnet] [UPGRADE=1]
# make image APP=paddle_resnet [VARIANT=cuda] [BASE=IMAGE] [ENGINE=podman] [BUILD_FLAGS=...]
SHELL := bash
APPS := $(patsubst %/run.sh,%,$(wildcard */run.sh))
DEVICE ?= cpu
APP ?= $(if $(filter npu,$(DEVICE)),$(subst /,,$(dir $(wildcard */requirements-npu.txt))),$(APPS))
JOBS ?= $(if $(filter cpu,$(DEVICE)),2,1)
VARIANT ?= cpu
MYPY_CACHES ?= .mypy_cache
export REPRISE_DATA := $(abspath $(DATA))
export REPRISE_EARLIER := $(abspath $(EARLIER))

# Optional parts that an app's tests cover.
EXTRAS_paddle_resnet := $(if $(filter Linux,$(shell uname -s)),requirements-dali.txt)
EXTRAS_mindspore_slb := requirements-oracle.txt

# What is checked besides an app, where its libraries are. The peers are written in PyTorch.
TYPED_paddle_resnet := prepare_images
TYPED_tensorflow_vnet := tools/*.py tools/benchmark tools/device_report
TYPED_pytorch_fixres_npu := tools/peers

# Horovod has an environment of its own, which takes about ten minutes to compile.
BEFORE_tensorflow_vnet := \
    REPRISE_HOROVOD_PYTHON=$$(PYTHON= bash common/setup.sh tensorflow_vnet requirements-horovod.txt) && \
    export REPRISE_HOROVOD_PYTHON &&

python = bash common/setup.sh $(1) $(CURDIR)/requirements-dev.txt $(EXTRAS_$(1))
pytest = bash tools/test.sh $(1) $(DEVICE) "$(EXTRAS_$(1))" $(2) $(if $(PASSED),&& touch $(PASSED)/$@)
app_tests = tests/$(1) tests/contract
# What needs no framework is tested once, in the first app's environment.
COMMON_TESTS := tests/common tests/prepare_images tests/contract
CHOSEN_TESTS := not release$(if $(filter 1,$(FULL)),, and not slow)

# The longest suites start first, so that the two jobs end together.
LONGEST_FIRST := tensorflow_epl_resnet tensorflow_vnet mindspore_slb pytorch_fixres_npu
APP_SUITES := $(filter $(APP),$(LONGEST_FIRST)) $(filter-out $(LONGEST_FIRST),$(APP))
suites = $(APP_SUITES) $(if $(filter-out test-cluster,$(1)),common)

.PHONY: test test-common test-release test-release-common test-cluster lint lock results benchmark image
.PHONY: device-report

# Goes on past a failing suite, and ends with a line for each.
test test-release test-cluster:
	@passed=$$(mktemp -d); \
	$(MAKE) --no-print-directory --keep-going --jobs $(JOBS) $(if $(filter-out 1,$(JOBS)),-O) \
	    PASSED="$$passed" $(addprefix $@-,$(call suites,$@)); status=$$?; echo; \
	for suite in $(call suites,$@); do \
	    if [[ -e $$passed/$@-$$suite ]]; then echo "$$suite: passed"; else echo "$$suite: FAILED"; fi; \
	done; \
	rm -r "$$passed"; exit $$status

$(APPS:%=test-%): test-%:
	@$(call pytest,$*,$(call app_tests,$*) -m 'not tiny_app and $(CHOSEN_TESTS)')

test-common:
	@$(call pytest,$(firstword $(APP)),$(COMMON_TESTS) -m 'not real_app and $(CHOSEN_TESTS)')

$(APPS:%=test-release-%): test-release-%:
	@$(BEFORE_$*) $(call pytest,$*,$(call app_tests,$*) -m 'not tiny_app')

test-release-common:
	@$(call pytest,$(firstword $(APP)),$(COMMON_TESTS) -m 'not real_app')

$(APPS:%=test-cluster-%): test-cluster-%:
	@$(call pytest,$*,tests/cluster)

lint: $(APP:%=types-%)
	@python=$$($(call python,$(firstword $(APP)))) && \
	"$$python" -m ruff check && "$$python" -m ruff format --check && \
	"$$(dirname "$$python")/lint-imports" --no-cache && \
	git ls-files -z '*.sh' '*.sbatch' .ci/run | xargs -0 "$$(dirname "$$python")/shellcheck" -x

$(APPS:%=types-%): types-%:
	@python=$$($(call python,$*)) && \
	"$$python" -m mypy --cache-dir "$(MYPY_CACHES)/$*" common $* $(TYPED_$*)

lock:
	@python=$$($(call python,$(firstword $(APP)))) && \
	"$$python" -m tools.lock $(if $(UPGRADE),--upgrade) $(APP) tools/peers

results:
	@python=$$($(call python,$(firstword $(APP)))) && "$$python" -m tools.results

benchmark:
	@python=$$($(call python,$(firstword $(APP)))) && \
	"$$python" -m tools.benchmark $(ONLY) && "$$python" -m tools.results

# The script reads the other variables from its environment, and its default device is cuda.
device-report:
	@bash tools/device_report.sh "$(APP)"

image:
	@bash tools/image.sh "$(APP)" "$(VARIANT)" $(BUILD_FLAGS)
