"""HTTP: the labelling page and what every app of hrn shares. Thin, like the command line."""
