"""The options that every recipe shares: their types, their flags and their YAML files."""
