"""Placement on described targets: against first-fit and TAC's picker, at scale, and with fitted costs."""
