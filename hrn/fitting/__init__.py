"""From features and labels to a calibrated head, in memory."""
