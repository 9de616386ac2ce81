"""The coherence penalty on MNIST: Figure 1 of Sokolić, Giryes, Sapiro and Rodrigues."""
