"""`hrn extend`: teaching a trained model one more leaf."""
