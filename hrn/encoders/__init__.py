"""From photos or names to features, with no tree and no head."""
