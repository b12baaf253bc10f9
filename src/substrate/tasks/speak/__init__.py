"""Text to speech, with Piper's voices."""
