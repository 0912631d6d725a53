"""The settings, for a command."""

from typing import Any

from stallscope import settings
from stallscope.cli.errors import as_usage_error
from stallscope.settings import Settings


def load(**flags: Any) -> Settings:
    with as_usage_error():
        return settings.load(**flags)
