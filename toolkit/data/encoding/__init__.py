"""From the files of a source to their shards, on all cores and resumably."""
