"""Opens, updates, closes and stores incidents."""
