"""What `mindrt verify` works with: how results differ, where that begins, and what each layer adds to it."""
