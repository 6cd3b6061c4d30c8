"""Text to speech: choosing the voice, reading the text, and joining its passages into one stream."""
