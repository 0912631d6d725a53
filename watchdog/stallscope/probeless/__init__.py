"""A diagnosis without the probe: logs, dumps and live stacks become observations, which the same rules assess."""
