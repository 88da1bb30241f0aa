# make test [APP=paddle_resnet] [DATA=FOLDER] [HOROVOD=1]    make lint    make results
# make image APP=paddle_resnet [VARIANT=cuda] [BASE=IMAGE] [ENGINE=podman] [BUILD_FLAGS=...]
SHELL := bash
APPS := $(patsubst %/run.sh,%,$(wildcard */run.sh))
APP ?= $(APPS)
VARIANT ?= cpu
export REPRISE_DATA := $(abspath $(DATA))

# Optional parts that an app's tests cover.
EXTRAS_paddle_resnet := $(if $(filter Linux,$(shell uname -s)),requirements-dali.txt)
EXTRAS_mindspore_slb := requirements-oracle.txt

# Horovod has an environment of its own, which takes about ten minutes to compile.
ifeq ($(HOROVOD),1)
BEFORE_tensorflow_vnet := \
    REPRISE_HOROVOD_PYTHON=$$(PYTHON= bash common/setup.sh tensorflow_vnet requirements-horovod.txt) && \
    export REPRISE_HOROVOD_PYTHON &&
endif

python = bash common/setup.sh $(1) $(CURDIR)/requirements-dev.txt $(EXTRAS_$(1))

.PHONY: test lint results image

# Goes on past a failing app, and ends with a line for each.
test:
	@lines=""; status=0; \
	for app in $(APP); do \
	    if $(MAKE) --no-print-directory test-$$app; then result=passed; \
	    else result=FAILED; status=1; fi; \
	    lines+="$$app: $$result\n"; \
	done; \
	printf "\n$$lines"; exit $$status

# common/ is tested in each app's environment, since their versions differ.
$(APPS:%=test-%): test-%:
	@$(BEFORE_$*) python=$$($(call python,$*)) && \
	REPRISE_APP=$* "$$python" -m pytest -q tests/common tests/$* tests/contract

lint: $(APP:%=types-%)
	@python=$$($(call python,$(firstword $(APP)))) && \
	"$$python" -m ruff check && "$$python" -m ruff format --check && \
	git ls-files -z '*.sh' .ci/run | xargs -0 "$$(dirname "$$python")/shellcheck" -x

$(APPS:%=types-%): types-%:
	@python=$$($(call python,$*)) && "$$python" -m mypy --cache-dir .mypy_cache/$* common tools $*

results:
	@python=$$($(call python,$(firstword $(APP)))) && "$$python" -m tools.results

image:
	@bash tools/image.sh "$(APP)" "$(VARIANT)" $(BUILD_FLAGS)
