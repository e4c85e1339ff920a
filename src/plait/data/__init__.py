"""From a user's files to the samples that training reads. `prepare` runs the steps, and `cache` keeps their results.

1. Files to rows: `sources` finds them, and `readers` and `tables` read them.
2. Rows to tokens (`convert`, which `ingest` runs in threads or `workers`): `documents` and `messages` say what a row
   means, `chat` renders it, `tokenizer` encodes it, and `spans` finds the trained tokens. They make a `corpus`.
3. Tokens to `sequences`, by cutting and `packing`.
4. Sequences to `samples`, in an `order` that needs no state.
"""
