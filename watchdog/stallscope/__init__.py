"""The sidecar: reads the probes' journals, compares the ranks, and reports."""

from stallscope_probe import __version__, forwarding

forwarding.adapt_on_import()

__all__ = ["__version__"]
