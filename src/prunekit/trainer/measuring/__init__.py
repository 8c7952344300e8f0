"""What a pruner or a report asks of the run: calibration inputs, scores and costs."""
