"""Servers under load, for the serving and relay suites. Linux only."""
