"""What users call. Each imports transformers only when it runs, since the package imports them all."""
