"""The tools of development. Run one from the root of the checkout, as in `python3 -m scripts.measure.dense`."""
