"""/v1/realtime: OpenAI's WebSocket for transcribing speech as it is spoken."""
