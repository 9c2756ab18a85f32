"""One module per library, and the conventions that they share."""
