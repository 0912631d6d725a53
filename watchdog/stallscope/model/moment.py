"""The type of the model's times."""

from typing import Annotated

Moment = Annotated[float, "monotonic"]
"""A time on the monotonic clock, or 0 for never. Fields of this type are moved to our clock when a peer sends them."""
