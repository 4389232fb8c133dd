"""What the scripts and the tests of the server share."""
