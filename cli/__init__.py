"""The `hrn` command: thin wrappers that print what the library returns."""
