"""The WebSocket protocol of openpi, for robots that already speak it."""
