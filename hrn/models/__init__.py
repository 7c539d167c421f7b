"""The networks: a backbone, a method's head on it, and the file that holds them."""
