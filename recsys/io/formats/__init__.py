"""A file for each format. `opening` picks among them."""
