"""A classifier's export without its training framework: prediction and INT8 calibration."""
