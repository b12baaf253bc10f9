"""Reading images and audio, off the event loop and within limits."""
