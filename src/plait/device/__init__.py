"""GPUs: their makers' figures, their fast paths, and the self-checks that decide which of those a run takes."""
