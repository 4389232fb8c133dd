"""What builds the wheel and draws the pictures of the docs."""
