"""One module for each engine. Each imports its engine, so import only the one that you use."""
