"""The glue between the callbacks and Lightning's Trainer."""
