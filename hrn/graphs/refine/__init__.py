"""`hrn refine`: proposing missing leaves, and finding labels that look wrong."""
