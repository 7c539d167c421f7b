"""Pages, plots and heat maps."""
