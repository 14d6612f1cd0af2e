"""Reading and writing: from files and tables to `Interactions`, and from results to files."""
