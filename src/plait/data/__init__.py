"""From a user's files to the samples that training reads. `prepare` runs the steps, and `cache` keeps their results.

1. Files to `rows`, in `readers/`. `documents` says what a row means: text, a completion, a chat or token ids.
2. Rows to a `corpus` of tokens and labels, in `tokenizing/`. Chats are first rendered as text, in `chat/`.
3. Tokens to `sequences`, by cutting and `packing`.
4. Sequences to `samples`, in an `order` that needs no state. The trainer joins those into a micro-`batch`.
"""
