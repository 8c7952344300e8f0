"""One reader a format. Each takes a `Listing`, and returns a `Catalog`, or None where the folder has another format."""
