"""From scores over the nodes to figures."""
