"""The sidecar: reads the probes' journals, compares the ranks, and reports."""

from stallscope_probe import __version__

__all__ = ["__version__"]
