"""Using a trained model: answers, heat maps and export."""
