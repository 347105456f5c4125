"""The values that the tables store, with the rules that belong to them. No I/O."""
