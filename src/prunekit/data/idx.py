"""The old path of `formats.idx`."""

from prunekit.data.formats.idx import read_array as read_array
