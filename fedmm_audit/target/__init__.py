"""The model under audit: any `nn.Module`, with its task."""
