"""Hearing the caller: echo, noise, voice activity, the end of a turn, and its transcript."""
