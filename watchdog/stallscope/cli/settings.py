"""The sidecar's settings: flags over environment variables over defaults."""

from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from stallscope.cli.errors import UsageError
from stallscope.rules import Limits
from stallscope_probe.journal import layout

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STALLSCOPE_", env_ignore_empty=True)

    dir: Path = Path(layout.DEFAULT_FOLDER)
    state_dir: Path = Field(default_factory=lambda: platformdirs.user_state_path("stallscope"))
    stall_seconds: Seconds = Limits.stall_seconds
    hang_seconds: Seconds = Limits.hang_seconds
    token: str | None = None

    @model_validator(mode="after")
    def _absolute(self) -> "Settings":
        self.dir, self.state_dir = self.dir.expanduser().absolute(), self.state_dir.expanduser().absolute()
        return self

    @property
    def limits(self) -> Limits:
        return Limits(self.stall_seconds, self.hang_seconds)


def load(**flags: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        where = f"STALLSCOPE_{name.upper()} (or --{name.replace('_', '-')})"
        raise UsageError(f"{where} is {first['input']!r}. {first['msg']}.") from None
