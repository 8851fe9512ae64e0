"""Stores of what a model computed for each sample of a data set. Nothing here imports torch."""
