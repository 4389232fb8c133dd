"""Writers of models with real shapes and random weights."""
