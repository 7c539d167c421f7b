"""`hrn fewshot`."""


def fewshot() -> None:
    raise NotImplementedError
