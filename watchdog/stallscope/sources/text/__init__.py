"""Logs and dumps, as people have them, into a Testimony."""
