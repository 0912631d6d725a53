"""Has vLLM's CPU platform take Triton's interpreter for triton-cpu, which the V2 model runner needs."""


def platform():
    """A platform plugin, since those load first. It names no platform."""
    from triton.backends import backends

    backends.setdefault("cpu", backends["nvidia"])
