"""Speech that a language model makes a frame at a time, and that a streaming decoder turns into sound."""
