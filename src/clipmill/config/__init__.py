"""From flags, YAML files and presets to the resolved options of a run."""
