"""What the commands share: parsing recipes, building and loading a model, and finding an example input."""
