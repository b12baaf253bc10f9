"""What the models that take one image and run it through one program have in common."""
