"""From a collection to a finished run."""
