"""The RJM paper's image experiment, on Intel scenes or on any folder of images."""
