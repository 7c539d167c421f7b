"""The most that hrn accepts. Each is far above real use; past it, input is refused at once."""

from hrn.errors import HrnError

LIMITS = {
    "rows": 5_000_000,
    "nodes": 200_000,
    "levels": 32,
    "pixels": 300_000_000,
}


def enforce(unit: str, count: int, subject: object) -> None:
    """Refuse `subject` if it has more of `unit` than the limit."""
    if count > LIMITS[unit]:
        raise HrnError(
            f"{subject} has more than {LIMITS[unit]:,} {unit}, which is the most that hrn "
            "accepts. Make it smaller."
        )
