"""The path of a call: its options, its route, autograd and the registered operators."""
