"""Turn text, whole or streamed, into pieces that a speech model says one at a time."""
