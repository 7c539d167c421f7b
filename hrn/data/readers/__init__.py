"""From a table, a folder or a benchmark to a `Listing`; from a file to a taxonomy."""
