"""The most that hrn accepts. Each is far above real use; past it, input is refused at once."""

from hrn.errors import HrnError

LIMITS = {
    "rows": 5_000_000,
    "nodes": 200_000,
    "levels": 32,
    "columns": 16_384,
    "characters in a cell": 16_000_000,
    "bytes when unpacked": 1_000_000_000,
    "pixels": 300_000_000,
}


def enforce(unit: str, count: int, subject: object) -> None:
    """Refuse `subject` if it has more of `unit` than the limit."""
    if count > LIMITS[unit]:
        raise HrnError(
            f"{subject} has more than {LIMITS[unit]:,} {unit}, which is the most that hrn "
            "accepts. Make it smaller."
        )
