"""`hrn label`."""


def label() -> None:
    """Label photos in the browser."""
    raise NotImplementedError
