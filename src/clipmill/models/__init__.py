"""Building and loading the models of open_clip and transformers."""
