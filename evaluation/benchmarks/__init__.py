"""The measurements in the docs. Each module runs with `python -m`."""
