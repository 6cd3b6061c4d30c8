"""A call as a state machine: typed commands in, typed events out. It has no socket, clock or model of its own."""
