"""Times the losses and the heads beside their peers."""
