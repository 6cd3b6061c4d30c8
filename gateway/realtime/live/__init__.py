"""The Live API, as a translation to and from a realtime call."""
