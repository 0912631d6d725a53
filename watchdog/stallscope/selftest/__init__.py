"""`stallscope selftest`: two ranks through the probe, on this machine's GPUs or on gloo."""
