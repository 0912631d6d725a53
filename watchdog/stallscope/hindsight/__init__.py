"""A diagnosis without the probe: a Testimony is made into a Snapshot, for the same rules and known bugs."""
