"""What quantisers need to know of a graph, whatever its format."""
