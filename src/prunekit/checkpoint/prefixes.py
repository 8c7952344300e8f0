"""The former home of `match_prefix`."""

from prunekit.checkpoint.keys import match_prefix as match_prefix
