"""The torch.library ops, their packed formats, and the choice of back end."""
