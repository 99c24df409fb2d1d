"""The torch.library ops on a block layout, each with its gradient and a plain-torch reference."""
