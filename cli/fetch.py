"""`hrn fetch`."""


def fetch() -> None:
    """Download an export's photos."""
    raise NotImplementedError
