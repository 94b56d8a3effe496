"""Results over a whole evaluation that are no mean over its passes."""
