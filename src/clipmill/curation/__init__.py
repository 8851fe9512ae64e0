"""Preparing data: packing, resharding, filtering, deduplicating and inspecting."""
