"""The Live API, which has one stream of audio each way, and no responses or items."""
