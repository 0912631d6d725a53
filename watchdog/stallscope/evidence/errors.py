class SourceFailed(Exception):
    """A source of evidence could not answer. The message says why, and what to change."""
