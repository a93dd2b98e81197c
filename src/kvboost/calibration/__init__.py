"""Learns a calibration from a deployment's prompts. `model/layers/calibration.py` applies it."""
