"""Speech to text: cutting a recording into windows, and joining their words and speakers."""
