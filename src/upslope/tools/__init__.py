"""The job around training: check, tune, report and record."""
