# So that make works from here as from the root.
.PHONY: test lint
test lint:
	@$(MAKE) --no-print-directory -C .. $@ DATA="$(abspath $(DATA))"
