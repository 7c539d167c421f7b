"""`predict`'s answers in the formats that camera-trap programs read."""

from hrn.data.exports.results.camtrap_dp import write_camtrap_dp
from hrn.data.exports.results.megadetector import write_megadetector

__all__ = ["write_camtrap_dp", "write_megadetector"]
