# So that make works from here as from the root.
.PHONY: test lint results image
test lint results:
	@$(MAKE) --no-print-directory -C .. $@ DATA="$(abspath $(DATA))"
image:
	@$(MAKE) --no-print-directory -C .. $@ APP=paddle_resnet
