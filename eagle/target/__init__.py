"""An unmodified transformers model, and everything that depends on that library's quirks."""
