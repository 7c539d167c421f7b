"""Every setting of a few-shot run."""

from dataclasses import dataclass

from hrn.errors import HrnError, unknown
from hrn.graphs.fewshot.episodes import Shape

CONV4 = "conv4"
"""The `--backbone` that is trained end to end, from random weights."""

_CHOICES = {"method": ("gnn", "egnn", "prototype"), "active": ("learned", "random")}
_LEAST = {"ways": 2, "test_ways": 2, "episodes": 2, "steps": 0} | dict.fromkeys(
    ("shots", "labelled", "queries", "layers", "batch_size"), 1
)
_ONLY_FOR = {
    "active": ("gnn",),
    "transductive": ("egnn",),
    "test_ways": ("egnn", "prototype"),  # a GNN's weights fix the number of ways
}


@dataclass(frozen=True)
class FewShotConfig:
    method: str = "egnn"
    ways: int = 5
    shots: int = 1
    labelled: int | None = None
    """How many of a class's shots show their label; all by default."""
    queries: int | None = None
    """Per episode. By default five per way where they share a graph, and else one per way."""
    test_ways: int | None = None
    siblings: bool = False
    """Whether the classes of an episode share a parent."""

    active: str | None = None
    """How the GNN picks one hidden label to see."""
    transductive: bool | None = None
    """Whether EGNN's queries share one graph, as they do by default."""
    layers: int = 3
    head_start: bool = True
    """Whether a graph method starts from the prototype solution, or as its paper does."""

    steps: int = 150
    batch_size: int = 4
    """Episodes per step."""
    learning_rate: float = 1e-3
    episodes: int = 600
    """Test episodes, with even queries and again with uneven ones."""

    def __post_init__(self) -> None:
        if problems := self._wrong_values() or self._conflicts():
            raise HrnError("\n".join(problems))

    @property
    def shares_graph(self) -> bool:
        return self.method == "egnn" and self.transductive is not False

    def shape(self, testing: bool = False) -> Shape:
        ways = (self.test_ways if testing else None) or self.ways
        one_graph_each = self.method != "prototype" and not self.shares_graph
        queries = self.queries or ways * (1 if one_graph_each else 5)
        return Shape(ways, self.shots, self.labelled or self.shots, queries)

    def _wrong_values(self) -> list[str]:
        problems = [
            str(unknown(_flag(name), value, choices))
            for name, choices in _CHOICES.items()
            if (value := getattr(self, name)) is not None and value not in choices
        ]
        return problems + [
            f"{_flag(name)} takes a whole number from {least} up, not {number!r}."
            for name, least in _LEAST.items()
            if (number := getattr(self, name)) is not None
            and not (isinstance(number, int) and number >= least)
        ]

    def _conflicts(self) -> list[str]:
        problems = [
            f"{_flag(name)} does not apply to {self.method}. Use --method {' or '.join(methods)}."
            for name, methods in _ONLY_FOR.items()
            if getattr(self, name) is not None and self.method not in methods
        ]
        labelled = self.shape().labelled
        if labelled > self.shots:
            problems.append(f"--labelled counts shots, so it cannot exceed --shots {self.shots}.")
        if self.active and labelled == self.shots:
            problems.append("--active asks for a hidden label. Set --labelled below --shots.")
        if self.active and self.layers < 2:
            problems.append("--active asks after the first layer, so it needs --layers 2 or more.")
        if not self.learning_rate > 0:
            problems.append(f"--learning-rate must be above 0, not {self.learning_rate}.")
        return problems


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
