"""Each use of a private API and each workaround for a library fault, with its reason."""
