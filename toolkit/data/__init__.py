"""From sources to the batch of step s: records, examples, the token store, rows and their order."""
