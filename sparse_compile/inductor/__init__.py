"""The `sparse_compile` back end of torch.compile, and `explain`."""
