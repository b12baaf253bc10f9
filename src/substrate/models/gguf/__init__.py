"""llama.cpp's file format, read as the checkpoint that it was converted from."""
