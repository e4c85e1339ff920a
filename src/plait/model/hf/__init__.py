"""All other architectures, trained as transformers' own classes."""
