"""Which run a checkpoint belongs to, and which checkpoint a run resumes from."""
