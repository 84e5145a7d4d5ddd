"""Presets for `--config`, one YAML file each."""
