"""Prunes many architectures with no configuration, and checks each result independently."""
