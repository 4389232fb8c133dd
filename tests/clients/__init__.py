"""`draftree serve`, as the official clients see it. `tests/e2e/serve.rs` runs these."""
