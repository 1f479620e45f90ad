"""What the tests in tests/backends/amd share."""
