"""`place`, `inspect` and `fit`: placement by the estimated costs of described targets."""
