"""Prepared tokens on disk: the cache, the shard of one file, and many shards read as one stream."""
