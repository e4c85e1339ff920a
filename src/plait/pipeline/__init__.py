"""Schedules as data, their simulator, and the executors that run a stage: action by action, or as CUDA graphs."""
