"""What all else stands on: checks of tensors, their layout and memory, and torch's private APIs."""
