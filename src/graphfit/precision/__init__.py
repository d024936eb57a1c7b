"""Int8: calibration, grids, weight rounding, and what each layer's rounding does to the model's outputs."""
