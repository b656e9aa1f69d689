"""Where a tensor's elements are, and writes to them."""
