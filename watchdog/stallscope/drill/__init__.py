"""Sends a staging server the shapes of traffic that provoke hangs. Nothing here knows any bug."""
