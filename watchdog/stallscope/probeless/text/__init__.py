"""Reads logs and dumps, as people have them, into observations."""
