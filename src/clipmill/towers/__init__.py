"""A model as two towers: one adapter for each library, the fast paths, freezing and LoRA."""
