"""Training and calibration of the detection head."""
