"""Segmentation with SAM 2: masks for clicks, for boxes, or for a whole scene."""
