"""Runnable examples. Run them from the root of the checkout, as `python -m examples.NAME`."""
