"""Finds the vLLM launches in what was pasted into `stallscope check`, and lists each word that it could not read."""
