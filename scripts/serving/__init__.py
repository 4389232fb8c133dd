"""What the scripts and tests of `draftree serve` share."""
