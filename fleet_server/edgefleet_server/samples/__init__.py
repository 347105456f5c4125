"""Samples from the field: storing, finding, labelling and erasing them."""
