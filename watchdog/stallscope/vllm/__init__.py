"""All that the sidecar knows of vLLM: its frames, log lines, process titles, config fields and known bugs."""
