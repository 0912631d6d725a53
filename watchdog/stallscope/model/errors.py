"""What `stallscope.api` raises. Each message names the cause and the next step."""


class StallscopeError(Exception):
    pass


class InputError(StallscopeError):
    """A file, a process or a setting that cannot be used."""


class SidecarError(StallscopeError):
    """A sidecar that cannot be reached, refuses the token, or does not have what was asked for."""
