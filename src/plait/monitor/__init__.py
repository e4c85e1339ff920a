"""What a run shows and records: metrics, the display, trackers and the trace."""
