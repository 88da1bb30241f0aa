"""make device-report: tries an app on a device, and writes one file about it."""
