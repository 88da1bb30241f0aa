"""Finding, reading, checking and writing the files of scans and masks."""
