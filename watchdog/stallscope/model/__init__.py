"""Plain frozen data: what was seen, what was found, and what is reported."""
