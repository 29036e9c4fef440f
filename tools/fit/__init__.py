"""`binpool fit`: `dry_run` runs the script once, `verdict` judges the runs, `search` finds a batch size.

`probe` and `values` run inside the script's process.
"""
