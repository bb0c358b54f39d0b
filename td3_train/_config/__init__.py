"""The settings: their schema, the presets, and how both become a run's `Config`."""
