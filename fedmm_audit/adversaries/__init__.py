"""Adversaries that alter training: poisoners, canaries and a malicious server's models."""
