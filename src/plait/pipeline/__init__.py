"""Schedules as data, their simulator and their executor."""
