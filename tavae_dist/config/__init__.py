"""The config schema, config composition from YAML files and overrides, and run ids."""
