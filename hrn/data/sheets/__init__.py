"""CSV, TSV and Excel files as tables of text, whatever they list."""
