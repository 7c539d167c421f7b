"""Graph methods beside the heads: learned graphs, few-shot episodes and new leaves."""
