"""Reads stored incidents from many places, and groups them by cause."""
