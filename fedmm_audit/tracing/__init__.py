"""Tracing of an `nn.Module`, and the descriptions of its layers that attacks work from."""
