"""`hrn refine`."""


def refine() -> None:
    raise NotImplementedError
