"""The loop from journals to a diagnosis."""
