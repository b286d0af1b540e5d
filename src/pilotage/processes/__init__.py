"""Child processes that never outlive their owner, and the channels that lead to them."""
