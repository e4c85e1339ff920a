"""Every flag and YAML key, as fields of `Settings` classes. Nothing here imports torch."""
