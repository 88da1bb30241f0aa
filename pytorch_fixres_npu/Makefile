# So that make works from here as from the root.
.PHONY: test test-cluster lint results image device-report
test test-cluster lint results:
	@$(MAKE) --no-print-directory -C .. $@ DATA="$(abspath $(DATA))"
image:
	@$(MAKE) --no-print-directory -C .. $@ APP=pytorch_fixres_npu
device-report:
	@bash ../tools/device_report.sh pytorch_fixres_npu
