"""Operations on tensors, gradients and autograd graphs."""
