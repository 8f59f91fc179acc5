"""Exports a model for another runtime. `exporter.export` writes a file, and `runners` opens one."""
