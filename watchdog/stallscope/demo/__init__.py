"""A miniature engine on real gloo, with the shapes of vLLM's classes, for the real probe to watch."""
