"""Rules on the ops and options that only TFLite has."""
