"""Every setting of a few-shot run."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from hrn.config import Settings
from hrn.errors import HrnError
from hrn.graphs.fewshot.episodes import Shape

CONV4 = "conv4"
"""The `--backbone` that is trained end to end, from random weights."""

_Count = Annotated[int, Field(ge=1, le=10_000)]
_Ways = Annotated[int, Field(ge=2, le=10_000)]


@dataclass(frozen=True, kw_only=True)
class FewShotConfig(Settings):
    method: Literal["gnn", "egnn", "prototype"] = "egnn"
    ways: _Ways = 5
    shots: _Count = 1
    labelled: _Count | None = None
    """How many of a class's shots show their label; all by default."""
    queries: _Count | None = None
    """Per episode. By default five per way where they share a graph, and else one per way."""
    test_ways: _Ways | None = None
    siblings: bool = False
    """Whether the classes of an episode share a parent."""

    active: Literal["learned", "random"] | None = None
    """How the GNN picks one hidden label to see."""
    transductive: bool | None = None
    """Whether EGNN's queries share one graph, as they do by default."""
    layers: Annotated[int, Field(ge=1, le=32)] = 3
    head_start: bool = True
    """Whether a graph method starts from the prototype solution, or as its paper does."""

    steps: Annotated[int, Field(ge=0)] = 150
    batch_size: _Count = 4
    """Episodes per step."""
    learning_rate: Annotated[float, Field(gt=0, le=10**6)] = 1e-3
    episodes: Annotated[int, Field(ge=2, le=10**6)] = 600
    """Test episodes, with even queries and again with uneven ones."""

    def __post_init__(self) -> None:
        labelled = self.shape().labelled
        if labelled > self.shots:
            raise HrnError(f"--labelled counts shots, so it cannot exceed --shots {self.shots}.")
        if self.active and self.method == "gnn" and labelled == self.shots:
            raise HrnError("--active asks for a hidden label. Set --labelled below --shots.")
        if self.active and self.layers < 2:
            raise HrnError("--active asks after the first layer, so it needs --layers 2 or more.")

    @property
    def shares_graph(self) -> bool:
        return self.method == "egnn" and self.transductive is not False

    def shape(self, testing: bool = False) -> Shape:
        ways = (self.test_ways if testing else None) or self.ways
        one_graph_each = self.method != "prototype" and not self.shares_graph
        queries = self.queries or ways * (1 if one_graph_each else 5)
        return Shape(ways, self.shots, self.labelled or self.shots, queries)

    def ignored(self, end_to_end: bool) -> list[str]:
        """The settings that this method takes no notice of, on Conv-4 or on fixed features."""
        names = {
            "gnn": ["transductive", "test_ways"],  # its weights fix the number of ways
            "egnn": ["active"],
            "prototype": ["active", "transductive", "layers", "head_start"],
        }[self.method]
        if end_to_end:
            return [*names, "image_size", "letterbox", "averaging", "second_look"]
        return names + ["steps", "batch_size", "learning_rate"] * (self.method == "prototype")
