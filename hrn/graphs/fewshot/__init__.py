"""`hrn fewshot`: graph networks that learn from episodes of a few photos."""
