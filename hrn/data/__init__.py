"""From users' files to one table of photos and nodes, and from photos to pixels."""
