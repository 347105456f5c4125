"""One module for each page or pair of pages, with a template of the same name."""
