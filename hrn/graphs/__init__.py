"""The learned graph and the few-shot networks."""
