"""What all endpoints share: the server, the app, access, quotas, reading bodies and writing streams."""
