"""TFLite files, and what their ops mean."""
