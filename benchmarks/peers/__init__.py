"""What a user could run instead of graphfit: each engine with each of its own optimizers and quantizers."""
