"""Lists beside a data set that state its images' splits or labels: `val.txt`, `labels.csv`, `splits.json`."""
