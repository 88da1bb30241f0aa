# So that make works from here as from the root.
.PHONY: test test-cluster lint results image device-report
test test-cluster lint results:
	@$(MAKE) --no-print-directory -C .. $@ DATA="$(abspath $(DATA))"
image:
	@$(MAKE) --no-print-directory -C .. $@ APP=tensorflow_epl_resnet
device-report:
	@bash ../tools/device_report.sh tensorflow_epl_resnet
