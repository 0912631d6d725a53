"""The other nodes' sidecars: finding them, asking them, comparing with them, and answering them."""
