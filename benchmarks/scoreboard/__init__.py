"""graphfit's plans against the fastest peer that meets the same error budget."""
