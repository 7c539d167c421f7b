"""From a file, a PIL image or an array to batches of pixels."""
