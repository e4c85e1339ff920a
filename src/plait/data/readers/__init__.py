"""From `--data` to rows: finding the files, and reading them in any format."""
