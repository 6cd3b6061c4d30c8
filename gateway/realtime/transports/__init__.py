"""The connections that carry a call. Any of them carries any dialect."""
