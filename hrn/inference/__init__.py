"""Using a trained model: answers, scoring and export."""
