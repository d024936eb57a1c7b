"""Rules, and the rewriter that applies them."""
