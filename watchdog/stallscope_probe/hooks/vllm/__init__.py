"""Hooks on vLLM, and all that the probe knows of it. `releases` holds the names that differ between releases."""
