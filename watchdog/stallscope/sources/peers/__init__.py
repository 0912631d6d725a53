"""The processes on other nodes, as their sidecars see them."""
