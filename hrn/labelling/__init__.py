"""Getting more and better labels: what to ask, proposals, suspects and new leaves."""
