"""The few tensor operations that models are written in, and what they mean."""
