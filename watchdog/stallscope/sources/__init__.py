"""Everything that produces a Snapshot."""
