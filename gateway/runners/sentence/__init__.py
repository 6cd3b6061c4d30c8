"""Speech from models that plan a whole sentence, and then decode it in windows."""
