"""The parts of step_speed.py."""
