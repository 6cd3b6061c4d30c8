# Publishes the UDP ports of WebRTC calls. Replicas cannot share them, so this is for one API process.
services:
  api:
    ports: ["${WEBRTC_LISTEN:-127.0.0.1}:50000-50099:50000-50099/udp"]
