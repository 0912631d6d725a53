"""What a hook may call: operations, waits, steps, call sites and device marks. It knows nothing of vLLM."""
