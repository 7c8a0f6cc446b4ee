"""What `bench`, `doctor` and `verify` measure and record."""
