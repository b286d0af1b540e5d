"""The agent: the only owner of a node's cores, memory and devices, and what runs tasks on them."""
