"""One concern of a run in each file. Every rank runs them, unless they only show or record."""
