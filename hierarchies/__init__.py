"""The benchmarks' taxonomies, as CSV files with a column per level."""
