"""The fused linear head: the loss of ``input @ linear_weight.T``, without holding those logits."""
