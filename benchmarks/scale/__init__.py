"""How graphfit's time and memory grow with the model and the samples."""
