"""`hrn extend`."""


def extend() -> None:
    raise NotImplementedError
