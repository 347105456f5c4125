"""Inputs that a device keeps: choosing, storing and labelling them, and hiding parts of them."""
