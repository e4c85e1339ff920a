"""Saving and loading training state, in a form that does not depend on the layout.

`saving/` and `loading/` move the tensors, in the `format/` that docs/checkpoint-format.md describes. `catalog` lists
the checkpoints on one disk, and `global_view` joins those of all machines. `commit` and `retention` add and remove
them. `history/` decides which one a run resumes from, and `hf/` reads and exports Hugging Face models.
"""
